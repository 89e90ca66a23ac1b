#include <unistd.h>

#include "base/ascii.h"
#include "base/error.h"
#include "base/home.h"
#include "base/spelling.h"
#include "cli/input.h"
#include "cli/interrupt.h"
#include "cli/line_editor.h"
#include "cli/reply.h"
#include "cli/request.h"
#include "cli/status_line.h"

#include <algorithm>
#include <fstream>

namespace stretto::cli {
namespace {

constexpr std::string_view kKeys = "Ctrl-C stops a reply, Ctrl-D leaves. /help lists the commands.";
constexpr std::string_view kHelp = R"(/system TEXT     Set the system message; without TEXT, remove it
/set NAME VALUE  Set a request option, such as /set temperature 0.7; without VALUE, unset it
/image FILE      Add a picture to the next message
/save FILE       Write the conversation to a new file, as a request that `stretto batch` takes
/clear           Start a new conversation
/exit            Leave
)";

// The first word, and what follows it.
std::pair<std::string_view, std::string_view> split_word(std::string_view text) {
  const size_t end = std::min(text.find_first_of(kBlanks), text.size());
  return {text.substr(0, end), trim(text.substr(end))};
}

// Other words that begin with a slash, such as paths, are the start of a message.
void refuse_misspelt_command(std::string_view word) {
  const std::vector<std::string> commands = {"/system", "/set", "/image", "/save", "/clear", "/exit", "/help"};
  if (word.rfind('/') != 0 || std::ranges::count(commands, word) > 0) return;
  if (const std::string advice = suggest_name(word, commands); !advice.empty()) {
    reject("unknown command {}{} To send the line as it is, begin it with a space", word, advice);
  }
}

class Chat {
 public:
  explicit Chat(const ChatCommand& command)
      : view_(command.view),
        request_(make_request(command.request)),
        system_(opening_messages(command)),
        images_(opening_images(command)),
        engine_(load_engine(with_defaults(command.engine, command.request))) {
    if (request_.contains("messages")) reject("--gen-kwargs cannot set the messages of a chat");
  }

  // Tells whether the chat goes on. A message that throws is left out of the conversation.
  bool take(std::string_view line) {
    const auto [word, rest] = split_word(line);
    if (rest.empty() && (word == "/exit" || word == "/bye")) return false;
    if (rest.empty() && (word == "/help" || word == "/?")) {
      Output::messages().write(kHelp);
    } else if (rest.empty() && word == "/clear") {
      turns_.clear();
      first_turn_ = 0;
      images_.clear();
    } else if (word == "/image") {
      images_.push_back(make_image_part(required(rest, "/image FILE")));
    } else if (word == "/system") {
      system_ = opening_messages({.system = rest.empty() ? std::nullopt : std::optional<std::string>(rest)});
    } else if (word == "/set") {
      set_option(required(rest, "/set NAME VALUE"));
    } else if (word == "/save") {
      save(required(rest, "/save FILE"));
    } else if (!trim(line).empty()) {
      refuse_misspelt_command(word);
      answer(line);
    }
    return !interrupted();
  }

 private:
  static std::string_view required(std::string_view argument, std::string_view usage) {
    if (argument.empty()) reject("expected {}", usage);
    return argument;
  }

  Json conversation(size_t first_turn) const {
    Json request = request_;
    Json& messages = request["messages"] = system_;
    messages.insert(messages.end(), turns_.begin() + first_turn, turns_.end());
    return request;
  }

  void set_option(std::string_view assignment) {
    const auto [typed, value] = split_word(assignment);
    if (typed == "parameter" && !value.empty()) return set_option(value);  // As ollama spells it.
    std::string name(typed);
    std::ranges::replace(name, '-', '_');
    const auto option = std::ranges::find(request_options(), name, &OptionInfo::name);
    Json changed = request_;
    // The engine has the words for a name that it does not know.
    changed[name] = value.empty() || option == request_options().end()
                        ? Json()
                        : make_request({.flags = {{&*option, std::string(value)}}})[name];
    Json trial = changed;
    trial["messages"].push_back(make_user_message("Hello", Json::array()));
    engine_.tokenize(dump_json(trial));
    request_ = std::move(changed);
  }

  void save(std::string_view file) const {
    const std::filesystem::path path = expand_home(std::string(file));
    if (std::filesystem::exists(path)) reject("{} exists already", file);
    std::ofstream stream(path);
    if (!(stream << dump_json(conversation(0)) << '\n' << std::flush)) fail("cannot write {}", file);
    Output::messages().write_text(strformat("Wrote {}\n", file), Ink::kDim);
  }

  // The oldest turns are left out until the reply has room. They stay in the conversation for /save.
  void answer(std::string_view text) {
    Json question = make_user_message(text, std::exchange(images_, Json::array()));
    const auto request_from = [&](size_t first_turn) {
      Json request = conversation(first_turn);
      request["messages"].push_back(question);
      return request;
    };
    const int context = engine_.info().max_context;
    const size_t longest_prompt = context - std::min(context / 4, kReplyRoom);
    size_t first = first_turn_;
    while (first < turns_.size() && engine_.tokenize(dump_json(request_from(first))).size() > longest_prompt)
      first += 2;
    if (first > first_turn_) {
      Output::messages().write_text(strformat("The context is full, so the first {} messages are dropped.\n", first),
                                    Ink::kDim);
    }

    const Result result = stream_reply(engine_, request_from(first), view_);
    first_turn_ = first;
    turns_.push_back(std::move(question));
    turns_.push_back({{"role", "assistant"}, {"content", result.reply.text}});
  }

  static constexpr int kReplyRoom = 1024;

  ViewSettings view_;
  Json request_;
  Json system_;                 // A list of at most one message.
  Json turns_ = Json::array();  // The user's and the model's messages in turn.
  size_t first_turn_ = 0;       // Of those that the model still sees.
  Json images_;                 // For the next message.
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
