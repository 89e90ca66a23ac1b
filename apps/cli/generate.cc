#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <string>
#include <string_view>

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

// "The {{3}} sat." becomes ["The ", {"hole": 3}, " sat."]. Braces around anything but a number are text.
Json parse_holes(std::string_view text) {
  Json parts = Json::array();
  size_t taken = 0;
  for (size_t open = text.find("{{"); open != std::string_view::npos; open = text.find("{{", open + 1)) {
    const size_t close = text.find("}}", open);
    if (close == std::string_view::npos) break;
    std::string_view inside = text.substr(open + 2, close - open - 2);
    inside.remove_prefix(std::min(inside.find_first_not_of(' '), inside.size()));
    inside = inside.substr(0, inside.find_last_not_of(' ') + 1);
    if (inside.find_first_not_of("-0123456789") != std::string_view::npos) continue;
    int rows = 0;
    if (std::from_chars(inside.begin(), inside.end(), rows).ptr != inside.end() || rows < 1) {
      reject("--fill: a hole needs its length in tokens, from 1, as in {{{{3}}}}; found {{{{{}}}}}", inside);
    }
    if (open > taken) parts.push_back(make_text(text.substr(taken, open - taken), "--fill"));
    parts.push_back({{"hole", rows}});
    taken = close + 2;
  }
  if (taken == 0) reject("--fill: the text has no hole; write {{{{3}}}} for one of three tokens");
  if (taken < text.size()) parts.push_back(make_text(text.substr(taken), "--fill"));
  return parts;
}

// Returns the message to send if the user gives no prompt.
std::string add_canvas(const GenerateCommand& command, Json& request) {
  if (!command.fill && !command.edit) return "";
  if (request.contains("canvas")) reject("--fill and --edit set canvas, so it cannot be given as well");
  if (command.edit) {
    const std::string draft = Input(*command.edit).read_text();
    if (draft.empty()) reject("--edit: {} is empty", *command.edit);
    request["canvas"].push_back({{"draft", make_text(draft, *command.edit)}});
    return "Correct this text, and reply with nothing else:\n\n" + draft;
  }
  std::string message = "Fill in the blanks, and reply with nothing but the whole text:\n\n";
  for (const Json& part : request["canvas"] = parse_holes(*command.fill)) {
    message += part.is_string() ? part.get<std::string>() : "___";
  }
  return message;
}

void add_input(const GenerateCommand& command, Json& request) {
  const std::string usual_message = add_canvas(command, request);
  for (const char* input : {"messages", "prompt", "prompt_token_ids"}) {
    if (!request.contains(input)) continue;
    if (command.prompt || command.prompt_file || command.system || !command.images.empty()) {
      reject("--gen-kwargs sets {}, so --prompt, --prompt-file, --system and --image cannot be used", input);
    }
    return;
  }
  std::string prompt = read_prompt(command);
  if (prompt.empty() && !command.raw) prompt = usual_message;
  if (prompt.empty() && command.images.empty()) {
    reject("the prompt is empty; give one after the model, or by --prompt, --prompt-file or standard input");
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
