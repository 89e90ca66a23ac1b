// A program written against the first release's C++ interface. It uses every name, and initializes structs by position
// as well as by name. It must go on compiling and passing unchanged.
#include <cstdio>
#include <type_traits>

#include "stretto/engine.h"
#include "stretto/options.h"

namespace {

int failures = 0;

void expect(bool holds, const char* what) {
  if (!holds) std::fprintf(stderr, "failed: %s\n", what);
  failures += !holds;
}

void use_structs() {
  using namespace stretto;
  const Candidate candidate{1, -1.0F};
  const OutputToken token{candidate.id, candidate.logprob, {candidate}};
  const ToolCall call{"f", "{}"};
  const Reply reply{"text", "thought", {call}, {token}};
  const DraftFrame frame{{DraftSpan{"a", 1, true}}, 2, 3};
  const Event event{reply, frame};
  const Result result{{1}, event.added, FinishReason::kLength, 7, {{"passes", Statistic(int64_t{1})}}, "{}"};
  expect(result.prompt_token_ids[0] == 1 && result.reply.text == "text" && result.reply.reasoning == "thought" &&
             result.reply.tool_calls[0].name == "f" && result.reply.tool_calls[0].arguments == "{}" &&
             result.reply.tokens[0].top[0].logprob == -1 && result.seed == 7 && result.json == "{}",
         "Result");
  expect(frame.spans[0].text == "a" && frame.spans[0].tokens == 1 && frame.spans[0].settled && frame.step == 2 &&
             frame.total_steps == 3 && event.frame.has_value(),
         "DraftFrame");
  static_assert(std::is_same_v<Statistic, std::variant<int64_t, double, bool, std::string>>);
  expect(to_string(FinishReason::kStop) == "stop" && to_string(result.finish_reason) == "length" &&
             to_string(FinishReason::kRepetition) == "repetition" && to_string(FinishReason::kCancelled) == "cancelled",
         "FinishReason");

  const ModelInfo info{"name", "family", {"plain"}, "device", 1, 2, 3, 4, true, 5, 6, 7};
  expect(info.name == "name" && info.family == "family" && info.methods[0] == "plain" && info.device == "device" &&
             info.layers == 1 && info.hidden_size == 2 && info.vocab_size == 3 && info.max_context == 4 &&
             info.takes_images && info.parameters == 5 && info.weight_bytes == 6 && info.cache_bytes_per_token == 7,
         "ModelInfo");
  const EngineLoad load{1, 2, 3, 4, 5, 6, 7};
  expect(load.waiting == 1 && load.running == 2 && load.passes == 3 && load.preemptions == 4 &&
             load.cache_bytes_limit == 5 && load.cache_bytes_used == 6 && load.cache_bytes_prefix == 7,
         "EngineLoad");
  const OptionInfo option{"name", OptionType::kBoolean, "group", "fallback", "range", "help"};
  expect(option.name == "name" && option.group == "group" && option.fallback == "fallback" && option.range == "range" &&
             option.help == "help",
         "OptionInfo");
  for (const OptionType other :
       {OptionType::kInteger, OptionType::kNumber, OptionType::kString, OptionType::kStrings, OptionType::kJson}) {
    expect(option.type != other, "OptionType");
  }
  for (const ErrorKind kind : {ErrorKind::kInvalidArgument, ErrorKind::kBusy, ErrorKind::kFailure}) {
    const Error error(kind, "message");
    const std::runtime_error& base = error;
    expect(error.kind() == kind && std::string_view(base.what()) == "message", "Error");
  }
}

void use_engine(const std::string& model, const std::string& new_folder) {
  using namespace stretto;
  const Progress progress = [](std::string_view, uint64_t, uint64_t) {};
  const EngineOptions by_position{model, "", "", "cpu", 1, "none", 64, 2, 3, 100'000'000, true, progress, "{}"};
  const EngineOptions by_name{.model = model,
                              .draft_model = "",
                              .revision = "",
                              .device = "cpu",
                              .threads = 1,
                              .quantize = "int8",
                              .max_context = 0,
                              .parallel = 8,
                              .max_queue = 0,
                              .cache_bytes = 0,
                              .prefix_cache = false,
                              .on_progress = progress,
                              .request_defaults = "{}"};
  write_quantized_model(by_name, new_folder);
  expect(inspect({.model = new_folder}).family == "qwen3" && !version().empty() && !request_options().empty(),
         "inspect");

  Engine first(by_position);
  Engine engine(std::move(first));
  first = std::move(engine);
  engine = std::move(first);
  expect(engine.info().max_context == 64 && !to_json(engine.info()).empty() && engine.load().waiting == 0, "info");
  const std::vector<int32_t> tokens = engine.tokenize(R"({"prompt": "Count"})");
  expect(engine.detokenize(tokens) == "Count" && !engine.token_bytes(tokens[0]).empty(), "tokenize");

  Generation generation = engine.submit(R"({"prompt": "Hi"})");
  generation.cancel();
  generation = engine.submit(R"({"messages": [{"role": "user", "content": "Count from 3 to 5."}]})");
  expect(generation.ready(std::chrono::minutes(2)) && generation.ended(std::chrono::minutes(2)), "waiting");
  std::string text;
  while (const std::optional<Event> event = generation.next()) text += event->added.text;
  expect(text == "3, 4, 5." && generation.result().reply.text == text, "text");
  try {
    engine.submit("[]");
    expect(false, "a refusal");
  } catch (const Error& error) {
    expect(error.kind() == ErrorKind::kInvalidArgument, "the refusal's kind");
  }
}

}  // namespace

// The arguments are the small Qwen3 checkpoint and a folder to make.
int main(int /*argc*/, char** argv) {
  use_structs();
  use_engine(argv[1], argv[2]);
  return failures;
}
