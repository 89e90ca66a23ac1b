#include <unistd.h>

#include "base/error.h"
#include "cli/input.h"
#include "cli/interrupt.h"
#include "cli/line_editor.h"
#include "cli/reply.h"
#include "cli/request.h"
#include "cli/status_line.h"

namespace stretto::cli {
namespace {

constexpr std::string_view kImageCommand = "/image ";
constexpr std::string_view kKeys =
    "Ctrl-C stops a reply, Ctrl-D leaves. /clear starts over, /image FILE adds a picture.";

class Chat {
 public:
  explicit Chat(const ChatCommand& command)
      : command_(command),
        request_(make_request(command.request)),
        messages_(opening_messages(command)),
        images_(opening_images(command)),
        engine_(load_engine(with_defaults(command.engine, command.request))) {
    if (request_.contains("messages")) reject("--gen-kwargs cannot set the messages of a chat");
  }

  // Tells whether the chat goes on. A message that throws is left out of the conversation.
  bool take(std::string_view line) {
    if (line == "/exit") return false;
    if (line == "/clear") {
      messages_ = opening_messages(command_);
      images_.clear();
    } else if (line.starts_with(kImageCommand)) {
      images_.push_back(make_image_part(line.substr(kImageCommand.size())));
    } else if (line.find_first_not_of(" \t\n") != std::string_view::npos) {
      answer(line);
    }
    return !interrupted();
  }

 private:
  void answer(std::string_view text) {
    Json question = make_user_message(text, std::exchange(images_, Json::array()));
    Json request = request_;
    request["messages"] = messages_;
    request["messages"].push_back(question);
    const Result result = stream_reply(engine_, std::move(request), command_.view);
    messages_.push_back(std::move(question));
    messages_.push_back({{"role", "assistant"}, {"content", result.reply.text}});
  }

  const ChatCommand& command_;
  Json request_;
  Json messages_;
  Json images_;  // For the next message.
  Engine engine_;
};

void chat_on_terminal(Chat& chat) {
  Output::messages().write_text(strformat("{}\n", kKeys), Ink::kDim);
  LineEditor editor;
  while (const std::optional<std::string> message = editor.read_message()) {
    try {
      if (!chat.take(*message) && !dismiss_ctrl_c()) return;
    } catch (const Error& error) {
      report_error(error.what());
    }
  }
}

void chat_from_pipe(Chat& chat) {
  Input input(kStandardInput);
  while (!input.exhausted()) {
    const std::optional<std::string> line = input.read_line(std::chrono::seconds(1));
    if (line && !chat.take(*line)) return;
  }
}

}  // namespace

int run(const ChatCommand& command) {
  Chat chat(command);
  if (isatty(STDIN_FILENO)) {
    chat_on_terminal(chat);
  } else {
    chat_from_pipe(chat);
  }
  return kExitSuccess;
}

}  // namespace stretto::cli
