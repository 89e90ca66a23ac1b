#include "server/openai/call.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "base/format.h"

namespace stretto::server {
namespace {

// Looking a field up takes linear time.
constexpr size_t kMaxFields = 256;

// These never change the reply. There is one model, so a client's name for it is among them.
constexpr std::array kInertFields = {
    "model",
    "id",
    "user",
    "safety_identifier",
    "store",
    "metadata",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
};

// Features that Stretto lacks, and the value, as JSON, with which a client asks for none of each.
struct MissingFeature {
  const char* field;
  std::string_view unused;
  std::string_view advice;
};

constexpr std::array<MissingFeature, 14> kMissingFeatures = {{
    {"functions", "[]", "; use tools"},
    {"function_call", R"("none")", "; use tool_choice"},
    {"modalities", R"(["text"])", "; the reply is text"},
    {"audio", "", "; the reply is text"},
    {"verbosity", R"("medium")", "; ask for the length in a message"},
    {"web_search_options", "", ""},
    {"moderation", "", ""},
    {"suffix", R"("")", "; write the model's fill-in-the-middle tokens into the prompt"},
    // vllm-router writes these into every request.
    {"no_stop_trim", "false", ""},
    {"continue_final_message", "false", "; continue a text with /v1/completions"},
    {"return_hidden_states", "false", ""},
    {"separate_reasoning", "true", " unless true"},
    {"stream_reasoning", "true", " unless true"},
    {"include_reasoning", "true", " unless true"},
}};

// The engine fills in the defaults, but the server needs to know these too.
constexpr std::array kShapingOptions = {"seed", "logprobs", "top_logprobs", "draft_frames"};

constexpr std::array<std::string_view, 7> kEfforts = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

[[noreturn]] void refuse(const std::string& field, std::string_view problem) {
  throw HttpError(400, strformat("{:.200} {}", field, problem), field.substr(0, 200));
}

bool as_flag(const std::string& field, const Json& value) {
  if (!value.is_boolean()) refuse(field, "must be true or false");
  return value.get<bool>();
}

// Also 16.0 and 1e3, where a double is still exact.
bool is_whole(const Json& value) {
  if (!value.is_number_float()) return value.is_number();
  const double number = value.get<double>();
  return number == std::floor(number) && std::abs(number) <= 0x1p53;
}

bool is_word_character(char letter) { return letter == '_' || (letter >= 'a' && letter <= 'z'); }

}  // namespace

Json parse_body(std::string_view body) {
  Json given = parse_json(body, "the request", ErrorKind::kInvalidArgument);
  if (!given.is_object()) throw HttpError(400, strformat("a request is a JSON object, not this {}", given.type_name()));
  if (given.size() > kMaxFields) throw HttpError(400, strformat("a request has at most {} fields", kMaxFields));
  Json fields = Json::object();
  fields.get_ref<Json::object_t&>().reserve(given.size());
  for (auto& [name, value] : given.get_ref<Json::object_t&>()) {
    if (!value.is_null() || name == "threshold") fields[name] = std::move(value);
  }
  return fields;
}

Call::Call(Endpoint endpoint, Json fields, const Json& defaults, int max_choices)
    : endpoint_(endpoint), options_(std::move(fields)) {
  drop_inert_fields();
  read_stream_options();
  shape_.token_ids = take_flag("return_token_ids");
  choices_per_prompt_ = take_count("n", 1, max_choices).value_or(1);
  if (take_count("best_of", 1, kMaxChoices).value_or(choices_per_prompt_) != choices_per_prompt_) {
    refuse("best_of", "is supported only when it equals n");
  }
  if (const auto limit = take_count("max_completion_tokens", 0, INT32_MAX)) options_["max_tokens"] = *limit;

  if (endpoint == Endpoint::kChat) {
    read_chat_fields();
  } else {
    read_text_fields();
  }
  for (const char* input : {"messages", "prompt", "prompt_token_ids"}) {
    if (options_.contains(input)) refuse(input, "does not belong in this request");
  }
  if (prompts_.size() * choices_per_prompt_ > static_cast<size_t>(max_choices)) {
    refuse("prompt", strformat("asks for more than {} choices in one request", max_choices));
  }

  apply_defaults(defaults);
  read_seed();
  const Json alternatives = options_.value("top_logprobs", Json());
  shape_.logprobs = options_.value("logprobs", Json()) == true || (alternatives.is_number() && alternatives != 0);
  shape_.draft_frames = options_.value("draft_frames", Json()) == true;
  if (shape_.echo && shape_.logprobs) refuse("echo", "with logprobs is not supported: prompts are not scored");
}

std::optional<Json> Call::take(const char* name) {
  const auto field = options_.find(name);
  if (field == options_.end()) return std::nullopt;
  std::optional<Json> value(std::in_place, std::move(*field));
  // Erasing in place would copy the values that follow, since their keys are constant.
  Json rest = Json::object();
  rest.get_ref<Json::object_t&>().reserve(options_.size());
  for (auto& [key, other] : options_.get_ref<Json::object_t&>()) {
    if (key != name) rest[key] = std::move(other);
  }
  options_ = std::move(rest);
  return value;
}

bool Call::take_flag(const char* name, bool fallback) {
  const std::optional<Json> value = take(name);
  return value ? as_flag(name, *value) : fallback;
}

std::optional<int> Call::take_count(const char* name, int least, int most) {
  const std::optional<Json> value = take(name);
  if (!value) return std::nullopt;
  if (!is_whole(*value) || value->get<double>() < least || value->get<double>() > most) {
    refuse(name, strformat("must be a whole number from {} to {}", least, most));
  }
  return value->get<int>();
}

void Call::drop_inert_fields() {
  for (const char* name : kInertFields) take(name);
  for (const MissingFeature& feature : kMissingFeatures) {
    const std::optional<Json> value = take(feature.field);
    if (value && dump_json(*value) != feature.unused) {
      refuse(feature.field, strformat("is not supported{}", feature.advice));
    }
  }
}

void Call::read_stream_options() {
  shape_.stream = take_flag("stream");
  const std::optional<Json> options = take("stream_options");
  if (!options) return;
  if (!options->is_object()) refuse("stream_options", "must be an object");
  for (const auto& [name, value] : options->get_ref<const Json::object_t&>()) {
    const std::string field = "stream_options." + name;
    if (value.is_null() || name == "include_obfuscation") continue;
    if (name == "include_usage") {
      shape_.final_usage = as_flag(field, value);
    } else if (name == "continuous_usage_stats") {
      shape_.running_usage = as_flag(field, value);
    } else {
      refuse(field, "is not known");
    }
  }
}

void Call::read_chat_fields() {
  std::optional<Json> messages = take("messages");
  if (!messages || !messages->is_array()) refuse("messages", "is required, as a list");
  for (Json& message : *messages) {
    // Some clients and routers use the shorter name, which most templates do not read.
    if (message.contains("reasoning")) message.emplace("reasoning_content", Json(message["reasoning"]));
  }
  prompts_.push_back(std::move(*messages));
  shape_.single_tool_call = !take_flag("parallel_tool_calls", true);
  if (take_flag("echo")) refuse("echo", "is supported only by /v1/completions");
  if (!take_flag("add_generation_prompt", true)) add_template_variable("add_generation_prompt", false);

  if (std::optional<Json> effort = take("reasoning_effort")) {
    if (!effort->is_string() || std::ranges::count(kEfforts, effort->get<std::string>()) == 0) {
      refuse("reasoning_effort", "must be none, minimal, low, medium, high, xhigh or max");
    }
    const bool thinks = *effort != "none";
    if (thinks) add_template_variable("reasoning_effort", std::move(*effort));
    const auto variables = options_.find("chat_template_kwargs");
    if (variables == options_.end() || !variables->contains("enable_thinking")) {
      options_.emplace("enable_thinking", thinks);
    }
  }
}

void Call::add_template_variable(const char* name, Json value) {
  Json& variables = options_["chat_template_kwargs"];
  if (!variables.is_null() && !variables.is_object()) refuse("chat_template_kwargs", "must be an object");
  variables.emplace(name, std::move(value));
}

void Call::read_text_fields() {
  read_prompts();
  shape_.echo = take_flag("echo");
  // Here `logprobs` is the number of alternatives. Some clients send the chat endpoint's boolean all the same.
  if (options_.value("logprobs", Json()).is_boolean()) return;
  if (const auto alternatives = take_count("logprobs", 0, INT32_MAX)) {
    options_["logprobs"] = true;
    options_.emplace("top_logprobs", *alternatives);
  }
}

void Call::read_prompts() {
  std::optional<Json> prompt = take("prompt");
  if (!prompt) prompt = take("prompt_token_ids");
  if (!prompt) refuse("prompt", "is required");
  if (prompt->is_array() && !prompt->empty() && !prompt->front().is_number()) {
    prompts_ = std::move(prompt->get_ref<Json::array_t&>());
  } else {
    prompts_.push_back(std::move(*prompt));
  }
  if (!std::ranges::all_of(prompts_, [](const Json& one) { return one.is_string() || one.is_array(); })) {
    refuse("prompt", "must be text, a list of token ids, or a list of either");
  }
}

void Call::apply_defaults(const Json& defaults) {
  for (const char* name : kShapingOptions) {
    if (!defaults.value(name, Json()).is_null()) options_.emplace(name, Json(defaults[name]));
  }
  options_.emplace("max_tokens", nullptr);  // Unset, so that there is an option for `engine_request` to follow.
}

void Call::read_seed() {
  if (const std::optional<Json> seed = take("seed")) {
    if (!is_whole(*seed)) refuse("seed", "must be a whole number");
    // OpenAI's seeds are signed.
    first_seed_ = seed->is_number_unsigned() ? seed->get<uint64_t>() : static_cast<uint64_t>(seed->get<int64_t>());
  } else if (choices_per_prompt_ > 1) {
    first_seed_ = std::random_device()();
  }
}

std::string Call::engine_request(int choice) const {
  const Json& input = prompt(choice);
  const char* name = endpoint_ == Endpoint::kChat ? "messages" : input.is_string() ? "prompt" : "prompt_token_ids";
  std::string request = dump_json(options_);  // Never empty, since it has max_tokens.
  request.pop_back();
  if (first_seed_) request += strformat(R"(,"seed":{})", *first_seed_ + choice % choices_per_prompt_);
  return request + strformat(R"(,"{}":{}}})", name, dump_json(input));
}

HttpError Call::explain(HttpError error) const {
  if (error.status != 400) return error;
  const std::string_view message = error.what();
  const char* input = endpoint_ == Endpoint::kChat ? "messages" : "prompt";
  // Clients shorten the conversation when they see this code.
  if (message.find("no room for a reply") != std::string_view::npos) {
    return {error.status, error.what(), input, "context_length_exceeded"};
  }
  for (auto word = message.begin(); word != message.end() && error.param.empty();) {
    const auto end = std::find_if_not(word, message.end(), is_word_character);
    const std::string name(word, end);
    if (name == input || options_.contains(name)) error.param = name;
    word = std::find_if(end, message.end(), is_word_character);
  }
  return error;
}

}  // namespace stretto::server
