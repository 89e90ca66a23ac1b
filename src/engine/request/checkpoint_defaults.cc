#include "engine/request/checkpoint_defaults.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/log.h"

namespace stretto {
namespace {

struct IgnoredKey {
  const char* name;
  std::optional<double> neutral;  // The value at which it changes nothing, besides null, false and an empty list.
};

constexpr IgnoredKey kIgnoredKeys[] = {
    {"bad_words_ids"},
    {"constraints"},
    {"dola_layers"},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"exponential_decay_length_penalty"},
    {"force_words_ids"},
    {"forced_bos_token_id"},
    {"forced_eos_token_id"},
    {"frequency_penalty", 0},
    {"guidance_scale", 1},
    {"max_time"},
    {"min_length", 0},
    {"min_new_tokens", 0},
    {"no_repeat_ngram_size", 0},
    {"num_beams", 1},
    {"penalty_alpha", 0},
    {"presence_penalty", 0},
    {"sequence_bias"},
    {"token_healing"},
    {"top_h"},
    {"typical_p", 1},
    {"watermarking_config"},
};

void warn_of_ignored_keys(const Config& generation, bool reads_max_new_tokens) {
  std::vector<std::string> names;
  for (const auto& [name, neutral] : kIgnoredKeys) {
    const Json value = generation.json().value(name, Json());
    if (!value.empty() && value != false && !(neutral && value == *neutral)) names.emplace_back(name);
  }
  if (!reads_max_new_tokens && generation.has("max_new_tokens")) names.emplace_back("max_new_tokens");
  if (!names.empty()) warn_once(strformat("{}: Stretto does not apply {}", generation.name(), join(names, ", ")));
}

// The special token that the chat template writes after an assistant's message, which is what a model tuned on that
// template ends its replies with.
Token end_of_turn(const TextFiles& text) {
  if (!text.chat_template) return kNoToken;
  constexpr std::string_view kReply = "The end of the reply.";
  const Json messages =
      Json::array({{{"role", "user"}, {"content", "Hello."}}, {{"role", "assistant"}, {"content", kReply}}});
  std::string rendered;
  try {
    rendered = text.chat_template->render(messages, Json(), {{"add_generation_prompt", false}}).text;
  } catch (const Error&) {
    return kNoToken;  // A template may refuse so plain a conversation. Requests will report its faults.
  }
  const size_t reply = rendered.rfind(kReply);
  if (reply == std::string::npos) return kNoToken;
  for (const Token token : text.tokenizer.encode(rendered.substr(reply + kReply.size()), false)) {
    if (text.tokenizer.is_special(token)) return token;
    if (text.tokenizer.bytes(token).find_first_not_of(" \n") != std::string_view::npos) break;
  }
  return kNoToken;
}

void add_once(std::vector<Token>& tokens, Token token) {
  if (token != kNoToken && std::ranges::count(tokens, token) == 0) tokens.push_back(token);
}

// Fine-tuning often updates only one of the places that name the end token, so each of them counts.
std::vector<Token> read_stop_tokens(const Family& family, const CheckpointConfigs& configs, const TextFiles& text) {
  const std::vector<int> of_model =
      configs.model.get("eos_token_id", configs.model.child("text_config").get("eos_token_id", family.stop_tokens));
  std::vector<Token> tokens = configs.generation.get("eos_token_id", of_model);
  for (const Token token : of_model) {
    // A config class's default id may have been left there, and is an ordinary token in another vocabulary.
    if (text.tokenizer.is_special(token)) add_once(tokens, token);
  }
  add_once(tokens, text.eos);
  add_once(tokens, end_of_turn(text));
  return tokens;
}

void read_stop_strings(const Config& generation, const Tokenizer& tokenizer, CheckpointDefaults& defaults) {
  constexpr std::string_view kKey = "stop_strings";
  const bool lone = generation.json().value(kKey, Json()).is_string();
  for (const std::string& stop :
       lone ? std::vector{generation.get<std::string>(kKey)} : generation.get<std::vector<std::string>>(kKey, {})) {
    if (stop.empty()) fail("{}: stop_strings has an empty string", generation.name());
    // Special tokens are left out of the text in which stop strings are sought.
    if (const std::optional<Token> token = tokenizer.find(stop); token && tokenizer.is_special(*token)) {
      add_once(defaults.stop_tokens, *token);
    } else {
      defaults.stop_strings.push_back(stop);
    }
  }
}

// As in transformers, ids outside the vocabulary are passed over: they could not be picked anyway.
std::vector<Token> read_suppressed(const Config& generation, std::string_view key, int vocab_size) {
  std::vector<Token> tokens = generation.get<std::vector<int>>(key, {});
  std::erase_if(tokens, [vocab_size](Token token) { return token < 0 || token >= vocab_size; });
  return tokens;
}

}  // namespace

CheckpointDefaults read_checkpoint_defaults(const TargetTraits& traits, const CheckpointConfigs& configs,
                                            const TextFiles& text) {
  const Config& generation = configs.generation;
  Json options = Json::object();
  CheckpointOptions checkpoint{configs.model, generation, options};
  const std::optional<bool> samples = generation.find<bool>("do_sample");
  if (samples == true) options["temperature"] = 1;
  for (const char* key : {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}) {
    checkpoint.copy(generation, key, key);
  }
  if (samples == false) options["temperature"] = 0;
  if (traits.family.read_options != nullptr) traits.family.read_options(checkpoint);
  warn_of_ignored_keys(generation, /*reads_max_new_tokens=*/checkpoint.max_tokens > 0);

  CheckpointDefaults defaults{
      .options = std::move(options),
      .stop_tokens = read_stop_tokens(traits.family, configs, text),
      .suppressed = read_suppressed(generation, "suppress_tokens", traits.vocab_size),
      .suppressed_first = read_suppressed(generation, "begin_suppress_tokens", traits.vocab_size),
      .max_tokens = checkpoint.max_tokens,
      .max_image_cells = configs.processor.child("image_processor").size("max_soft_tokens", 0)};
  read_stop_strings(generation, text.tokenizer, defaults);
  return defaults;
}

}  // namespace stretto
