// From GGUF's vocabulary to the tokenizer's files. The rules for splitting text are not in a GGUF file, only their
// name.
#include <algorithm>
#include <array>
#include <string_view>
#include <tuple>
#include <unordered_map>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/names.h"

namespace stretto::gguf {
namespace {

enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

constexpr std::string_view kSpaceMarker = "▁";
constexpr size_t kMaxPieceBytes = 128;  // A longer SentencePiece token is never made by merging.
constexpr size_t kMaxMerges = 1 << 21;

constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kLlama3Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen35Words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|)"
                                          R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kTekkenWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// How a byte-level tokenizer splits text into words before merging.
struct PreTokenizer {
  std::string_view name;
  std::array<std::string_view, 4> patterns;  // Applied in turn.
  bool whole_words = false;                  // A word that is a token is taken without merging.
  bool adds_bos = false;                     // Unless the file says.
};

constexpr PreTokenizer kPreTokenizers[] = {
    {"llama-bpe", {kLlama3Words}, true, true},
    {"llama3", {kLlama3Words}, true, true},
    {"llama-v3", {kLlama3Words}, true, true},
    {"falcon3", {kLlama3Words}, true, true},
    {"smaug-bpe", {kLlama3Words}},
    {"dbrx", {kLlama3Words}},
    {"qwen2", {kQwen2Words}},
    {"deepseek-r1-qwen", {kQwen2Words}},
    {"qwen35", {kQwen35Words}},
    {"tekken", {kTekkenWords}, true, true},
    {"pixtral", {kTekkenWords}, true, true},
    {"smollm", {R"(\p{N})", kGpt2Words}},
    {"starcoder", {R"(\p{N})", kGpt2Words}},
    {"refact", {R"(\p{N})", kGpt2Words}},
    {"gpt-2", {kGpt2Words}},
    {"default", {R"([\p{P}$+<=>^~|]+)", kGpt2Words, R"(\p{N}+)", "[0-9]{3}"}},
};

// A file names one end token, but a chat model may end its turn with another.
constexpr std::string_view kEndMarkers[] = {"<|eot_id|>",    "<|eom_id|>", "<|end_of_text|>", "<|im_end|>",
                                            "<|endoftext|>", "<eos>",      "<turn|>",         "<|tool_response>"};

bool is_end_marker(std::string_view token) {
  return token.starts_with('<') && std::ranges::count(kEndMarkers, token) > 0;
}

// "<|turn>" or "<turn|>".
bool is_gemma_marker(std::string_view token) {
  return token.size() > 4 && token.starts_with('<') && token.ends_with('>') &&
         (token[1] == '|' || token.ends_with("|>"));
}

struct Vocabulary {
  explicit Vocabulary(const Header& header) : metadata(header.metadata), tokens(list(header, "tokens")) {
    types = metadata.get("tokenizer.ggml.token_type", std::vector<int>(tokens.size(), kNormal));
    if (types.size() != tokens.size())
      fail("{} has {} token types for {} tokens", metadata.name(), types.size(), tokens.size());
    // Converters often fail to mark these, and demote Gemma's markers of thoughts and tool calls on purpose.
    const bool gemma = metadata.get<std::string>("tokenizer.ggml.model", "") == "gemma4";
    for (size_t id = 0; id < tokens.size(); ++id) {
      if (is_end_marker(tokens[id]) || (gemma && is_gemma_marker(tokens[id]))) types[id] = kControl;
    }
  }

  static std::span<const std::string_view> list(const Header& header, std::string_view name) {
    const auto found = header.string_lists.find(strformat("tokenizer.ggml.{}", name));
    return found == header.string_lists.end() ? std::span<const std::string_view>() : found->second;
  }

  // `role` is "bos", "eos" or the like. Some files say "none" by an id that is out of range.
  std::optional<int> special(std::string_view role) const {
    const double id = metadata.get(strformat("tokenizer.ggml.{}_token_id", role), -1.0);
    return id >= 0 && id < static_cast<double>(tokens.size()) ? std::optional(static_cast<int>(id)) : std::nullopt;
  }

  bool is_added(size_t id) const { return types[id] == kUnknown || types[id] == kControl || types[id] == kUserDefined; }

  const Config& metadata;
  std::span<const std::string_view> tokens;
  std::vector<int> types;
};

// A JSON string. The library's writer would take longer than all the rest of loading the tokenizer.
void append_quoted(std::string& json, std::string_view text) {
  json += '"';
  for (const char letter : text) {
    if (static_cast<unsigned char>(letter) < ' ') {
      json += strformat("\\u{:04x}", static_cast<int>(letter));
      continue;
    }
    if (letter == '"' || letter == '\\') json += '\\';
    json += letter;
  }
  json += '"';
}

// SentencePiece merges whichever neighbours make the token with the best score. As a list of merges, that is every way
// of cutting a token into two tokens, in the order of the scores.
void append_merges_by_score(std::string& json, const Vocabulary& vocabulary) {
  const auto scores = vocabulary.metadata.get("tokenizer.ggml.scores", std::vector<double>(vocabulary.tokens.size()));
  if (scores.size() != vocabulary.tokens.size()) fail("{} lacks some tokens' scores", vocabulary.metadata.name());
  std::unordered_map<std::string_view, int> ids;
  for (int id = 0; id < std::ssize(scores); ++id) {
    if (vocabulary.types[id] == kNormal && vocabulary.tokens[id].size() <= kMaxPieceBytes)
      ids.emplace(vocabulary.tokens[id], id);
  }
  std::vector<std::tuple<double, int, int, int>> merges;  // The negated score, and the whole, left and right tokens.
  for (const auto& [text, id] : ids) {
    for (size_t cut = 1; cut < text.size(); ++cut) {
      const auto left = ids.find(text.substr(0, cut));
      const auto right = left == ids.end() ? left : ids.find(text.substr(cut));
      if (right != ids.end()) merges.emplace_back(-scores[id], id, left->second, right->second);
    }
    if (merges.size() > kMaxMerges) fail("{}: its vocabulary has too many merges", vocabulary.metadata.name());
  }
  std::ranges::sort(merges);
  for (const auto& [score, whole, left, right] : merges) {
    json += json.ends_with('[') ? "[" : ",[";
    append_quoted(json, vocabulary.tokens[left]);
    json += ',';
    append_quoted(json, vocabulary.tokens[right]);
    json += ']';
  }
}

const PreTokenizer& find_pre_tokenizer(const Config& metadata) {
  const auto name = metadata.get<std::string>("tokenizer.ggml.pre", "default");
  const auto* found = std::ranges::find(kPreTokenizers, name, &PreTokenizer::name);
  if (found == std::end(kPreTokenizers))
    fail("{}: the pre-tokenizer '{}' is not supported", metadata.name(), printable(name));
  if (name == "default") {
    warn_once(
        strformat("{} does not say how to split text, so its replies may be poor; convert it again", metadata.name()));
  }
  return *found;
}

Json sequence(const char* key, Json steps) { return {{"type", "Sequence"}, {key, std::move(steps)}}; }

Json replace(std::string_view from, std::string_view to) {
  return {{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
}

void describe_byte_level(const PreTokenizer& rules, Json& file) {
  const Json bytes = {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}};
  Json steps = Json::array();
  for (const std::string_view pattern : rules.patterns) {
    if (!pattern.empty())
      steps.push_back({{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}});
  }
  steps.push_back(bytes);
  file["pre_tokenizer"] = sequence("pretokenizers", std::move(steps));
  file["decoder"] = bytes;
}

// Spaces are spelt as a marker, and unknown characters as their bytes. One space may be put in front of the text, and
// then also after each added token unless the file says "first".
void describe_space_marker(const Config& metadata, bool prefix_by_default, Json& file) {
  Json decoders = Json::array({replace(kSpaceMarker, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}});
  Json& normalizers = file["normalizer"]["normalizers"];
  const bool only_first = metadata.get<std::string>("tokenizer.ggml.metaspace.prepend_scheme", "") == "first";
  if (only_first || metadata.get("tokenizer.ggml.add_space_prefix", prefix_by_default)) {
    decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
    if (only_first) {
      file["pre_tokenizer"] = {
          {"type", "Metaspace"}, {"replacement", kSpaceMarker}, {"prepend_scheme", "first"}, {"split", false}};
    } else {
      normalizers.push_back({{"type", "Prepend"}, {"prepend", kSpaceMarker}});
    }
  }
  normalizers.push_back(replace(" ", kSpaceMarker));
  file["decoder"] = sequence("decoders", std::move(decoders));
}

Json post_processor(const Vocabulary& vocabulary, bool bos_by_default) {
  Json step = {{"type", "TemplateProcessing"}, {"single", Json::array()}};
  const auto add = [&](const char* role, bool by_default) {
    const std::optional<int> id = vocabulary.special(role);
    if (!id || !vocabulary.metadata.get(strformat("tokenizer.ggml.add_{}_token", role), by_default)) return;
    step["single"].push_back({{"SpecialToken", {{"id", role}}}});
    step["special_tokens"][role]["ids"] = Json::array({*id});
  };
  add("bos", bos_by_default);
  step["single"].push_back({{"Sequence", {{"id", "A"}}}});
  add("eos", false);
  return step;
}

}  // namespace

std::string make_tokenizer_json(const Model& model) {
  const Vocabulary vocabulary(model.header());
  const Config& metadata = vocabulary.metadata;
  if (vocabulary.tokens.empty()) fail("{} has no vocabulary", model.name());
  const auto kind = metadata.get<std::string>("tokenizer.ggml.model");
  Json file = {{"normalizer", sequence("normalizers", Json::array())}, {"added_tokens", Json::array()}};
  if (metadata.get("tokenizer.ggml.normalizer.nfc", false))
    file["normalizer"]["normalizers"].push_back({{"type", "NFC"}});
  std::string bpe = R"("model":{"type":"BPE",)";
  if (kind == "gpt2") {
    const PreTokenizer& rules = find_pre_tokenizer(metadata);
    describe_byte_level(rules, file);
    file["post_processor"] = post_processor(vocabulary, rules.adds_bos);
    bpe += strformat(R"("ignore_merges":{},)", rules.whole_words);
  } else if (kind == "llama" || kind == "gemma4") {
    describe_space_marker(metadata, kind == "llama", file);
    file["post_processor"] = post_processor(vocabulary, true);
    bpe += R"("byte_fallback":true,)";
  } else {
    fail("{}: the tokenizer '{}' is not supported; expected gpt2, llama or gemma4", model.name(), printable(kind));
  }

  bpe += R"("vocab":{)";
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    const std::string_view text = vocabulary.tokens[id];
    if (vocabulary.types[id] == kUnused && text.starts_with("[PAD")) continue;  // It fills the table, and has no text.
    if (!bpe.ends_with('{')) bpe += ',';
    append_quoted(bpe, text);
    bpe += ':' + std::to_string(id);
    if (!vocabulary.is_added(id)) continue;
    const bool special = vocabulary.types[id] != kUserDefined;
    file["added_tokens"].push_back({{"id", id}, {"content", text}, {"special", special}, {"normalized", false}});
  }
  bpe += R"(},"merges":[)";
  if (kind == "llama") {
    append_merges_by_score(bpe, vocabulary);
  } else {
    for (const std::string_view merge : Vocabulary::list(model.header(), "merges")) {
      if (!bpe.ends_with('[')) bpe += ',';
      append_quoted(bpe, merge);
    }
  }
  std::string json = dump_json(file);
  json.back() = ',';
  return json.append(bpe).append("]}}");
}

Config make_tokenizer_config(const Model& model) {
  const Vocabulary vocabulary(model.header());
  Json config = Json::object();
  for (const auto& [role, name] :
       {std::pair("bos", "bos_token"), {"eos", "eos_token"}, {"unknown", "unk_token"}, {"padding", "pad_token"}}) {
    if (const std::optional<int> id = vocabulary.special(role)) config[name] = vocabulary.tokens[*id];
  }
  return {std::move(config), model.name()};
}

Config make_generation_config(const Model& model) {
  const Vocabulary vocabulary(model.header());
  std::vector<int> ends;
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const std::optional<int> id = vocabulary.special(role)) ends.push_back(*id);
  }
  for (int id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    // Each text counts once, so that the list stays short whatever the file holds.
    const auto has_same_text = [&](int end) { return vocabulary.tokens[end] == vocabulary.tokens[id]; };
    if (is_end_marker(vocabulary.tokens[id]) && std::ranges::none_of(ends, has_same_text)) ends.push_back(id);
  }
  Json config = {{"eos_token_id", ends}};
  for (const auto& [key, name] : {std::pair("general.sampling.temp", "temperature"),
                                  {"general.sampling.top_k", "top_k"},
                                  {"general.sampling.top_p", "top_p"},
                                  {"general.sampling.min_p", "min_p"},
                                  {"general.sampling.penalty_repeat", "repetition_penalty"},
                                  {"tokenizer.ggml.suppress_tokens", "suppress_tokens"}}) {
    if (vocabulary.metadata.has(key)) config[name] = vocabulary.metadata.json().at(key);
  }
  return {std::move(config), model.name()};
}

}  // namespace stretto::gguf
