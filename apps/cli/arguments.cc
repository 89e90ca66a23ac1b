// The only file that includes CLI11, which is slow to compile.
#include "cli/arguments.h"

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <memory>

#include "base/error.h"
#include "base/log.h"
#include "base/spelling.h"
#include "cli/input.h"
#include "engine/load_options.h"

namespace stretto::cli {
namespace {

constexpr const char* kLoading = "Loading";
constexpr const char* kModelFlagHelp = "The model, in place of the first argument";

// "512MB", "1.5 GiB", "8G"; a bare number is bytes.
uint64_t parse_size(const std::string& text) {
  char* end = nullptr;
  double bytes = std::strtod(text.c_str(), &end);
  std::string unit;
  for (const unsigned char letter : std::string_view(end)) {
    if (letter != ' ') unit += static_cast<char>(std::tolower(letter));
  }
  if (const size_t power = std::string_view("kmgt").find(unit[0]); power != std::string_view::npos) {
    const bool binary = unit[1] == 'i';
    bytes *= std::pow(binary ? 1024 : 1000, power + 1);
    unit.erase(0, binary ? 2 : 1);
  }
  const bool in_range = bytes >= 1 && bytes < 0x1p63;
  if (!in_range || !(unit.empty() || unit == "b")) {
    reject("--cache-memory takes a size such as 512MB or 1.5GiB, not '{}'", text);
  }
  return static_cast<uint64_t>(bytes);
}

// Hands on each value as it was typed. An option bound to a vector would split "[a,b]" and drop "{}".
CLI::Option* add_verbatim(CLI::App& app, const std::string& name, const std::string& help,
                          const std::function<void(std::string)>& take) {
  return app.add_option(name, CLI::callback_t(), help)->each(take)->take_all();
}

void add_count(CLI::App& app, const std::string& name, int& count, int least, const std::string& help,
               const std::string& group) {
  const auto take = [&count, name, least](const std::string& text) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
    if (error != std::errc() || *end != '\0' || count < least) {
      reject("{} takes a whole number from {}, not '{}'", name, least, text);
    }
  };
  add_verbatim(app, name, help, take)->type_name("N")->group(group);
}

std::string model_help() { return std::string(load_options().front().help); }

void add_load_flag(CLI::App& app, const LoadOption& option, std::string& value) {
  const std::string fallback = value.empty() ? "" : strformat(" (default: {})", value);
  app.add_option(std::string(option.flags), value, std::string(option.help) + fallback)->group(kLoading);
}

void add_load_flag(CLI::App& app, const LoadOption& option, int& count) {
  add_count(app, std::string(option.flags), count, 0, std::string(option.help), kLoading);
}

void add_load_flag(CLI::App& app, const LoadOption& option, uint64_t& bytes) {
  add_verbatim(app, std::string(option.flags), std::string(option.help),
               [&bytes](const std::string& text) { bytes = parse_size(text); })
      ->type_name("SIZE")
      ->group(kLoading);
}

// The flag gives the opposite of the default.
void add_load_flag(CLI::App& app, const LoadOption& option, bool& value) {
  app.add_flag_callback(
         std::string(option.flags), [&value, opposite = !value] { value = opposite; }, std::string(option.help))
      ->group(kLoading);
}

void add_load_flags(CLI::App& app, EngineOptions& engine, LoadLevel level) {
  for (const LoadOption& option : load_options()) {
    if (option.flags.empty() || option.level > level) continue;
    std::visit([&](auto field) { add_load_flag(app, option, engine.*field); }, option.field);
  }
}

void add_model_flags(CLI::App& app, EngineOptions& engine, LoadLevel level) {
  app.add_option("-m,--model", engine.model, kModelFlagHelp)->group(kLoading);
  add_load_flags(app, engine, level);
}

std::string describe(const OptionInfo& option) {
  std::string text = option.help;
  if (!option.range.empty()) text += strformat(" Values: {}.", option.range);
  if (!option.fallback.empty()) text += strformat(" Default: {}.", option.fallback);
  return text;
}

const char* value_name(OptionType type) {
  switch (type) {
    case OptionType::kInteger: return "N";
    case OptionType::kNumber: return "X";
    case OptionType::kJson: return "JSON";
    case OptionType::kStrings: return "TEXT ...";
    default: return "TEXT";
  }
}

void add_request_flags(CLI::App& app, RequestFlags& request) {
  add_verbatim(app, "--gen-kwargs", "Any request options, as a JSON object; flags override them",
               [&request](std::string text) { request.gen_kwargs = std::move(text); })
      ->type_name("JSON")
      ->multi_option_policy(CLI::MultiOptionPolicy::Throw);
  for (const OptionInfo& option : request_options()) {
    std::string name = option.name;
    std::ranges::replace(name, '_', '-');
    const auto take = [&request, &option](std::string value) { request.flags.push_back({&option, std::move(value)}); };
    CLI::Option* flag = option.type == OptionType::kBoolean
                            ? app.add_flag(strformat("--{0},!--no-{0}", name))->each(take)
                            : add_verbatim(app, "--" + name, "", take)->type_name(value_name(option.type));
    flag->description(describe(option))->group(option.group);
  }
}

void add_conversation_flags(CLI::App& app, Conversation& conversation) {
  app.add_option("--system", conversation.system, "A system message");
  add_verbatim(app, "--image", "An image file to show the model; may be repeated", [&conversation](std::string path) {
    conversation.images.push_back(std::move(path));
  })->type_name("FILE");
  app.add_flag_callback(
      "--no-live", [&conversation] { conversation.view.live = false; }, "Do not show a diffusion model's drafts");
  add_count(app, "--diffusion-unmasking-width", conversation.view.max_width, 0,
            "The most columns that the live view takes (default: the window's)", app.option_defaults()->get_group());
  add_model_flags(app, conversation.engine, LoadLevel::kRunning);
  add_request_flags(app, conversation.request);
}

void add_flags(CLI::App& app, GenerateCommand& command) {
  CLI::Option* prompt = app.add_option("-p,--prompt", command.prompt, "The prompt (default: standard input)");
  app.add_option("--prompt-file", command.prompt_file, "A file that holds the prompt")
      ->type_name("FILE")
      ->excludes(prompt);
  CLI::Option* fill =
      app.add_option("--fill", command.fill, "For a diffusion model: the reply, with {{N}} for each hole of N tokens");
  app.add_option("--edit", command.edit, "For a diffusion model: a file whose text the reply starts from, and revises")
      ->type_name("FILE")
      ->excludes(fill);
  CLI::Option* raw = app.add_flag("--raw", command.raw, "Continue the prompt as it is, without the chat template");
  app.add_flag("--json", command.json, "Print the whole result as one line of JSON");
  add_conversation_flags(app, command);
  raw->excludes("--system", "--image");
}

void add_flags(CLI::App& app, ChatCommand& command) { add_conversation_flags(app, command); }

void add_flags(CLI::App& app, BatchCommand& command) {
  add_model_flags(app, command.engine, LoadLevel::kServing);
  add_request_flags(app, command.request);
}

void choose_log_level(const std::string& name) {
  if (name == "error") return set_log_level(LogLevel::kError);
  if (name == "warning") return set_log_level(LogLevel::kWarning);
  if (name == "info") return set_log_level(LogLevel::kInfo);
  if (name == "debug") return set_log_level(LogLevel::kDebug);
  reject("--log-level takes error, warning, info or debug, not '{}'", name);
}

void add_flags(CLI::App& app, ServeCommand& command) {
  server::ServerOptions& server = command.server;
  const std::string group = app.option_defaults()->get_group();
  app.add_option("--host", server.host, "The address to listen on (default: 127.0.0.1; 0.0.0.0 is all)");
  add_count(app, "--port", server.port, 0, "The port (default: 8080; 0 picks a free one)", group);
  add_verbatim(app, "--api-key", "The key that clients must send (default: $STRETTO_API_KEY, else none)",
               [&server](std::string key) {
                 if (key.empty()) reject("--api-key is empty");
                 server.access.api_key = std::move(key);
               })
      ->type_name("KEY");
  add_verbatim(app, "--allow-origin", "A site whose pages may call the server; may be repeated",
               [&server](std::string origin) { server.access.origins.push_back(std::move(origin)); })
      ->type_name("ORIGIN");
  add_verbatim(app, "--allow-host", "A name that the server is reached by; may be repeated",
               [&server](std::string host) { server.access.hosts.push_back(std::move(host)); })
      ->type_name("NAME");
  add_verbatim(app, "--log-level", "error, warning, info (default: a line for each request) or debug", choose_log_level)
      ->type_name("LEVEL");
  app.add_option("--served-model-name", server.model_name, "The model's name in replies");
  add_count(app, "--max-queue", server.max_queue, 1,
            strformat("How many requests may wait; more get a 429 (default: {})", server.max_queue), group);
  add_count(app, "--client-timeout", server.client_timeout_seconds, 1,
            strformat("Seconds that a client may take to send a request or leave a reply unread (default: {})",
                      server.client_timeout_seconds),
            group);
  add_model_flags(app, command.engine, LoadLevel::kServing);
  add_request_flags(app, command.request);
}

void add_flags(CLI::App& app, BenchCommand& command) {
  BenchOptions& bench = command.options;
  const std::string group = app.option_defaults()->get_group();
  const auto add_list = [&app](const char* name, auto& values, const char* help) {
    app.add_option(name, values, help)->delimiter(',')->type_name("LIST");
  };
  app.add_option("--shape", bench.shape,
                 "Random weights instead of a model: nemotron-3b, nemotron-8b, nemotron-14b, diffusion-gemma, "
                 "gemma4-26b, llada2-mini, qwen3-0.6b, qwen3-8b, qwen3-8b-dflash2, qwen3-8b-dspark, qwen3.5-27b or "
                 "qwen3.5-35b-a3b");
  add_count(app, "--layers", bench.layers, 1, "Cut the shape down to this many layers", group);
  add_count(app, "--experts", bench.experts, 1, "Limit the shape's routers to this many experts", group);
  add_list("--sections", bench.sections, "Of passes, prefill, steps, speculation and methods");
  add_list("--context", bench.contexts, "Tokens in the cache (default: 1024)");
  add_list("--rows", bench.rows, "Rows in a pass, or left in a compact turbo step (default: 1,8,16,32)");
  add_count(app, "--prefill", bench.prefill, 1, "Tokens in the prefill (default: 512)", group);
  add_count(app, "--repeats", bench.repeats, 1, "Timed passes behind each median (default: 10)", group);
  add_list("--requests", bench.requests, "Requests that speculate together (default: 1)");
  add_list("--acceptance", bench.acceptances, "The scripted chance that a draft is right (default: 0,0.5,0.85)");
  add_count(app, "--tokens", bench.tokens, 1, "Tokens in a reply (default: 512)", group);
  app.add_option("-p,--prompt", bench.prompt, "The prompt for the methods (default: a text to edit)");
  app.add_flag("--json", command.json, "Print one line of JSON");
  app.add_option("MODEL,-m,--model", bench.engine.model, model_help());
  add_load_flags(app, bench.engine, LoadLevel::kRunning);
}

void add_flags(CLI::App& app, InfoCommand& command) {
  app.add_option("MODEL,-m,--model", command.engine.model, model_help())->required();
  app.add_flag("--json", command.json, "Print one line of JSON");
  add_load_flags(app, command.engine, LoadLevel::kMemory);
}

void add_flags(CLI::App& app, QuantizeCommand& command) {
  add_model_flags(app, command.engine, LoadLevel::kFiles);
  app.get_option("--quantize")->required()->description("fp8, int8, int4 or int4-calibrated");
  app.add_option("-o,--output", command.output, "The folder to make")->type_name("FOLDER")->required();
}

void add_flags(CLI::App& app, PerplexityCommand& command) {
  app.add_flag("--json", command.json, "Print one line of JSON");
  add_model_flags(app, command.engine, LoadLevel::kMemory);
  app.get_option("--max-context")->description("The tokens in each window of the text (default: 2048)");
}

// The format and the device decide whether the model will run, which is checked before its weights are fetched.
void add_flags(CLI::App& app, PullCommand& command) {
  app.add_option("-m,--model", command.engine.model, kModelFlagHelp)->group(kLoading);
  for (const LoadOption& option : load_options()) {
    if (option.name != "revision" && option.name != "quantize" && option.name != "device") continue;
    add_load_flag(app, option, command.engine.*std::get<std::string EngineOptions::*>(option.field));
  }
}

void add_flags(CLI::App& app, ListCommand& command) { app.add_flag("--json", command.json, "Print one line of JSON"); }

void add_flags(CLI::App& app, RemoveCommand& command) {
  app.add_option("MODEL", command.model, "A name that `stretto list` shows")->required();
  app.add_flag("-y,--yes", command.yes, "Do not ask");
}

void add_flags(CLI::App& /*app*/, OptionsCommand& /*command*/) {}

// The plain arguments of a command that takes a model: the model, unless --model names it, and then at most one more.
struct PlainArguments {
  const char* second_name = nullptr;
  const char* second_help = nullptr;
  std::optional<std::string> first;
  std::optional<std::string> second;

  void declare(CLI::App& app) {
    app.add_option("MODEL", first, model_help());
    if (second_name != nullptr) app.add_option(second_name, second, second_help);
  }

  // Returns the argument that is not the model.
  std::optional<std::string> take_model(std::string& model) const {
    if (model.empty()) {
      if (!first) reject("--model is required, unless the first argument names the model");
      model = *first;
      return second;
    }
    if (second || (first && second_name == nullptr))
      reject("unexpected argument '{}'; see --help", second ? *second : *first);
    return first;
  }
};

template <class Settings>
void take_argument(Settings& command, const std::optional<std::string>& argument) {
  if constexpr (requires { command.file; }) {
    if (!argument) reject("FILE is required, after the model; - is standard input");
    command.file = *argument;
  }
}

// Piped text joins a plain prompt, as in `git diff | stretto generate MODEL "Explain this:"`.
void take_argument(GenerateCommand& command, const std::optional<std::string>& prompt) {
  if (!prompt) return;
  if (command.prompt || command.prompt_file) reject("unexpected argument '{}'; a prompt was given already", *prompt);
  const std::string piped = isatty(STDIN_FILENO) ? "" : Input(kStandardInput).read_text();
  command.prompt = piped.empty() ? *prompt : *prompt + "\n\n" + piped;
}

template <class Settings>
void add_command(CLI::App& app, const std::string& name, const std::string& help, Command& chosen,
                 std::optional<PlainArguments> arguments = std::nullopt) {
  const auto settings = std::make_shared<Settings>();
  const auto plain = std::make_shared<std::optional<PlainArguments>>(std::move(arguments));
  CLI::App& command = *app.add_subcommand(name, help);
  // CLI11 compares each new flag with all the others, which for every command together would delay the start by 20 ms.
  command.preparse_callback([settings, plain, &command](size_t /*words_left*/) {
    if (*plain) (*plain)->declare(command);
    add_flags(command, *settings);
  });
  command.callback([settings, plain, &chosen] {
    if constexpr (requires { settings->engine; }) {
      if (*plain) take_argument(*settings, (*plain)->take_model(settings->engine.model));
    }
    chosen = *settings;
  });
}

// --help leaves the options that few need to --help-all.
void hide_rare_flags(CLI::App& command) {
  constexpr std::array kCommon = {"--max-tokens",  "--temperature", "--seed",    "--enable-thinking",
                                  "--model",       "--quantize",    "--device",  "--draft-model",
                                  "--max-context", "--parallel",    "--threads", "--revision"};
  const std::string own_group = command.option_defaults()->get_group();
  for (CLI::Option* option : command.get_options()) {
    const bool common = std::ranges::any_of(kCommon, [&](const char* name) { return option->check_name(name); });
    if (!common && option->get_group() != own_group) option->group("");
  }
}

// Shows only an option's type after its name, and not which others it excludes.
class HelpFormatter : public CLI::Formatter {
 public:
  std::string make_option_opts(const CLI::Option* option) const override {
    if (option->get_expected_max() == 0) return "";
    return strformat(" {}{}", option->get_type_name(), option->get_required() ? " (required)" : "");
  }
};

// CLI11 marks each --no- form with the value that it stands for.
std::string tidy_help(std::string help) {
  constexpr std::string_view kMark = "{false}";
  for (size_t at = 0; (at = help.find(kMark, at)) != std::string::npos;)
    help.replace(at, kMark.size(), kMark.size(), ' ');
  return help;
}

// What to type in place of a command or flag of ollama or llama.cpp.
constexpr std::pair<std::string_view, std::string_view> kCounterparts[] = {
    {"run", "`stretto chat MODEL` or `stretto generate MODEL PROMPT`"},
    {"show", "`stretto info MODEL`"},
    {"ls", "`stretto list`"},
    {"help", "`stretto --help` or `stretto COMMAND --help`"},
    {"-n", "--max-tokens"},
    {"--n-predict", "--max-tokens"},
    {"-c", "--max-context"},
    {"--ctx-size", "--max-context"},
    {"-t", "--threads"},
    {"-ngl", "--device"},
    {"--n-gpu-layers", "--device"},
    {"-f", "--prompt-file"},
    {"--repeat-penalty", "--repetition-penalty"},
};

// The end of the message about a word that is none of `names`.
std::string advise(std::string_view word, const std::vector<std::string>& names) {
  for (const auto& [theirs, ours] : kCounterparts) {
    const bool applies = !ours.starts_with('-') || std::ranges::count(names, ours) > 0;
    if (theirs == word && applies) return strformat("; use {}", ours);
  }
  const std::string suggestion = suggest_name(word, names);
  return suggestion.empty() ? "; see --help" : suggestion;
}

// A misspelt word is the likely cause of whatever else went wrong, so it is reported first.
void reject_unknown_words(CLI::App& app) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const std::vector<std::string> unknown = app.remaining(true);
  if (unknown.empty()) return;
  const auto flag = std::ranges::find_if(
      unknown, [](const std::string& word) { return word.size() > 1 && word.starts_with('-') && word != "--"; });
  std::vector<std::string> names;
  if (!app.remaining().empty() && !unknown.front().starts_with('-')) {
    for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
    reject("unknown command '{}'{}", unknown.front(), advise(unknown.front(), names));
  }
  if (flag == unknown.end()) {
    const bool takes_prompt = !chosen.empty() && chosen.front()->get_name() == "generate";
    reject("unexpected argument '{}'; {}", unknown.front(), takes_prompt ? "put the prompt in quotes" : "see --help");
  }
  for (const CLI::Option* option : (chosen.empty() ? app : *chosen.front()).get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  const std::string typed = flag->substr(0, flag->find('='));
  if (!chosen.empty() && std::ranges::count(names, typed) > 0) reject("{} belongs after the command", typed);
  reject("unknown option {}{}", typed, advise(typed, names));
}

}  // namespace

Command parse_arguments(int argc, const char* const* argv) {
  CLI::App app("Fast inference for diffusion language models and speculative decoding.", "stretto");
  app.set_version_flag("--version", strformat("stretto {}\n", version()));
  app.set_help_all_flag("--help-all", "Print this help with every flag");
  app.require_subcommand(0, 1);
  app.formatter(std::make_shared<HelpFormatter>());
  app.get_formatter()->column_width(38);
  app.get_formatter()->right_column_width(62);

  Command chosen;
  add_command<GenerateCommand>(app, "generate", "Answer one prompt", chosen,
                               PlainArguments{"PROMPT", "The prompt; piped text is added after it"});
  add_command<ChatCommand>(app, "chat", "Hold a conversation in the terminal", chosen, PlainArguments{});
  add_command<BatchCommand>(app, "batch", "Turn lines of JSON requests into lines of JSON results", chosen,
                            PlainArguments{"FILE", "One JSON request per line; - is standard input"});
  add_command<ServeCommand>(app, "serve", "Serve the OpenAI API and a chat page over HTTP", chosen, PlainArguments{});
  add_command<BenchCommand>(app, "bench", "Time passes and methods, beside this machine's limit", chosen);
  add_command<InfoCommand>(app, "info", "Describe a model without loading its weights", chosen);
  add_command<QuantizeCommand>(app, "quantize", "Write a quantized copy of a model", chosen, PlainArguments{});
  add_command<PerplexityCommand>(app, "perplexity", "Measure how well a model predicts a text", chosen,
                                 PlainArguments{"FILE", "The text; - is standard input"});
  add_command<PullCommand>(app, "pull", "Download a model from the Hugging Face Hub", chosen, PlainArguments{});
  add_command<ListCommand>(app, "list", "List the downloaded models", chosen);
  add_command<RemoveCommand>(app, "rm", "Remove a downloaded model", chosen);
  add_command<OptionsCommand>(app, "options", "List the request options as Markdown", chosen);

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForAllHelp&) {
    return PrintCommand{tidy_help(app.help())};
  } catch (const CLI::CallForHelp&) {
    // llama.cpp's flag for a model on the Hub reads as -h -f.
    if (std::count(argv, argv + argc, std::string_view("-hf")) > 0) reject("unknown option -hf; use -m, or no flag");
    for (CLI::App* command : app.get_subcommands()) hide_rare_flags(*command);
    return PrintCommand{tidy_help(app.help())};
  } catch (const CLI::CallForVersion& call) {
    return PrintCommand{call.what()};
  } catch (const CLI::ParseError& error) {
    reject_unknown_words(app);
    reject("{}", error.what());
  }
  if (app.get_subcommands().empty()) reject("name a command; `stretto --help` lists them");
  return chosen;
}

}  // namespace stretto::cli
