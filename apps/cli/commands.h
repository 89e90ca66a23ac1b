// A command is a struct of its settings and a `run` that returns the exit status. arguments.cc fills the structs.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "server/server.h"
#include "stretto/bench.h"
#include "stretto/engine.h"
#include "stretto/options.h"

namespace stretto::cli {

inline constexpr int kExitSuccess = 0;
inline constexpr int kExitFailure = 1;
inline constexpr int kExitWrongCall = 2;

// A request option as it was typed.
struct RequestFlag {
  const OptionInfo* option = nullptr;
  std::string value;
};

struct RequestFlags {
  std::string gen_kwargs;          // A JSON object, which `flags` override.
  std::vector<RequestFlag> flags;  // In the order given.
};

struct ViewSettings {
  bool live = true;
  int max_width = 0;  // Of the live view, in columns; 0 is the window's.
};

// What `generate` and `chat` share.
struct Conversation {
  EngineOptions engine;
  RequestFlags request;
  ViewSettings view;
  std::optional<std::string> system;
  std::vector<std::string> images;  // Files that go with the first message.
};

struct GenerateCommand : Conversation {
  std::optional<std::string> prompt;
  std::optional<std::string> prompt_file;
  std::optional<std::string> fill;  // A text with holes.
  std::optional<std::string> edit;  // A file that holds a draft.
  bool raw = false;
  bool json = false;
};

struct ChatCommand : Conversation {};

struct BatchCommand {
  EngineOptions engine;
  RequestFlags request;
  std::string file;
};

struct ServeCommand {
  EngineOptions engine;
  RequestFlags request;
  server::ServerOptions server;
};

struct BenchCommand {
  BenchOptions options;
  bool json = false;
};

struct InfoCommand {
  EngineOptions engine;
  bool json = false;
};

struct QuantizeCommand {
  EngineOptions engine;
  std::string output;
};

struct PerplexityCommand {
  EngineOptions engine;
  std::string file;
  bool json = false;
};

struct PullCommand {
  EngineOptions engine;
};

struct ListCommand {
  bool json = false;
};

struct RemoveCommand {
  std::string model;
  bool yes = false;
};

struct OptionsCommand {};

// For --help and --version.
struct PrintCommand {
  std::string text;
};

int run(const GenerateCommand& command);
int run(const ChatCommand& command);
int run(const BatchCommand& command);
int run(const ServeCommand& command);
int run(const BenchCommand& command);
int run(const InfoCommand& command);
int run(const QuantizeCommand& command);
int run(const PerplexityCommand& command);
int run(const PullCommand& command);
int run(const ListCommand& command);
int run(const RemoveCommand& command);
int run(const OptionsCommand& command);
int run(const PrintCommand& command);

using Command =
    std::variant<PrintCommand, GenerateCommand, ChatCommand, BatchCommand, ServeCommand, BenchCommand, InfoCommand,
                 QuantizeCommand, PerplexityCommand, PullCommand, ListCommand, RemoveCommand, OptionsCommand>;

}  // namespace stretto::cli
