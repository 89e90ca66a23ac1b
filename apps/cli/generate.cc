#include <unistd.h>

#include "base/error.h"
#include "cli/input.h"
#include "cli/reply.h"
#include "cli/request.h"
#include "cli/status_line.h"

namespace stretto::cli {
namespace {

std::string read_prompt(const GenerateCommand& command) {
  if (command.prompt) return *command.prompt;
  if (command.prompt_file) return Input(*command.prompt_file).read_text();
  return isatty(STDIN_FILENO) ? "" : Input(kStandardInput).read_text();
}

void add_input(const GenerateCommand& command, Json& request) {
  for (const char* input : {"messages", "prompt", "prompt_token_ids"}) {
    if (!request.contains(input)) continue;
    if (command.prompt || command.prompt_file || command.system || !command.images.empty()) {
      reject("--gen-kwargs sets {}, so --prompt, --prompt-file, --system and --image cannot be used", input);
    }
    return;
  }
  const std::string prompt = read_prompt(command);
  if (prompt.empty() && command.images.empty()) {
    reject("the prompt is empty; give one by --prompt, --prompt-file or standard input");
  }
  if (command.raw) {
    request["prompt"] = make_text(prompt, "the prompt");
  } else {
    request["messages"] = opening_messages(command);
    request["messages"].push_back(make_user_message(prompt, opening_images(command)));
  }
}

}  // namespace

int run(const GenerateCommand& command) {
  Json request = make_request(command.request);
  add_input(command, request);
  Engine engine = load_engine(command.engine);
  if (command.json) {
    print_reply_json(engine, request);
  } else {
    stream_reply(engine, std::move(request), command.view);
  }
  return kExitSuccess;
}

}  // namespace stretto::cli
