#include "text/bpe/description.h"

#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "text/bpe/json_cursor.h"
#include "text/utf8.h"

namespace stretto::bpe {
namespace {

using Behavior = PreTokenizer::Behavior;

constexpr size_t kMaxSteps = 16;
constexpr size_t kMaxFrameTokens = 1024;
constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

const std::string& text_of(const Json& part, const char* key) { return part.at(key).get_ref<const std::string&>(); }

bool is_set(const Json& part, const char* key) { return part.contains(key) && !part.at(key).is_null(); }

bool flag(const Json& part, const char* key, bool fallback) {
  return is_set(part, key) ? part.at(key).get<bool>() : fallback;
}

[[noreturn]] void refuse(std::string_view what, std::string_view name) {
  fail("the {} {:?} is not supported", what, name.substr(0, 80));
}

Token read_id(const Json& id) {
  if (!id.is_number_unsigned() || id.get<uint64_t>() >= kMaxTokens) {
    fail("a token id must be a whole number below {}", kMaxTokens);
  }
  return id.get<Token>();
}

// The steps of a part of the pipeline, with any nested "Sequence" undone.
void collect_steps(const Json& part, const char* list_key, std::vector<const Json*>& steps) {
  if (part.is_null()) return;
  if (text_of(part, "type") == "Sequence") {
    for (const Json& step : part.at(list_key)) collect_steps(step, list_key, steps);
  } else {
    steps.push_back(&part);
  }
  if (steps.size() > kMaxSteps) fail("more than {} {} are not supported", kMaxSteps, list_key);
}

std::vector<const Json*> steps_of(const Json& part, const char* list_key) {
  std::vector<const Json*> steps;
  collect_steps(part, list_key, steps);
  return steps;
}

Pattern read_pattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  if (pattern.contains("Regex")) return Pattern::regex(text_of(pattern, "Regex"));
  return Pattern::literal(text_of(pattern, "String"));
}

std::vector<AddedToken> read_added_tokens(const Json& list) {
  std::vector<AddedToken> tokens;
  for (const Json& entry : list) {
    const bool special = flag(entry, "special", false);
    tokens.push_back({.id = read_id(entry.at("id")),
                      .content = text_of(entry, "content"),
                      .special = special,
                      .normalized = flag(entry, "normalized", !special),
                      .single_word = flag(entry, "single_word", false),
                      .lstrip = flag(entry, "lstrip", false),
                      .rstrip = flag(entry, "rstrip", false)});
  }
  return tokens;
}

Normalizer::Step read_normalizer_step(const Json& step) {
  const std::string& type = text_of(step, "type");
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return Normalizer::UnicodeForm{.compose = type.back() == 'C', .compatibility = type[2] == 'K'};
  }
  if (type == "Prepend") return Normalizer::Prepend{text_of(step, "prepend")};
  if (type == "Replace") return Normalizer::Replace{read_pattern(step), text_of(step, "content")};
  if (type == "Strip") return Normalizer::Strip{flag(step, "strip_left", true), flag(step, "strip_right", true)};
  refuse("normalizer", type);
}

Normalizer read_normalizer(const Json& part) {
  Normalizer normalizer;
  for (const Json* step : steps_of(part, "normalizers")) normalizer.steps.push_back(read_normalizer_step(*step));
  return normalizer;
}

Behavior read_behavior(const Json& step) {
  const std::string& name = text_of(step, "behavior");
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  refuse("split behavior", name);
}

struct Metaspace {
  std::string marker;
  bool prepends;
  bool only_at_start;
};

Metaspace read_metaspace(const Json& step) {
  const std::string& marker = text_of(step, "replacement");
  if (marker.empty() || first_char(marker).size != marker.size()) refuse("Metaspace replacement", marker);
  const std::string scheme = is_set(step, "prepend_scheme") ? text_of(step, "prepend_scheme") : "always";
  if (scheme != "always" && scheme != "first" && scheme != "never") refuse("prepend scheme", scheme);
  return {marker, scheme != "never" && flag(step, "add_prefix_space", true), scheme == "first"};
}

PreTokenizer read_pre_tokenizer(const Json& part) {
  std::vector<PreTokenizer::Step> steps;
  const auto split = [&](Pattern delimiter, Behavior behavior, bool invert = false) {
    steps.emplace_back(PreTokenizer::Split{std::move(delimiter), behavior, invert});
  };
  bool spells_bytes = false;
  for (const Json* step : steps_of(part, "pretokenizers")) {
    const std::string& type = text_of(*step, "type");
    if (type == "Split") {
      split(read_pattern(*step), read_behavior(*step), flag(*step, "invert", false));
    } else if (type == "Digits") {
      split(Pattern::regex(R"(\p{N})"),
            flag(*step, "individual_digits", false) ? Behavior::kIsolated : Behavior::kContiguous);
    } else if (type == "Punctuation") {
      split(Pattern::regex(R"([\p{P}$+<=>^`|~])"), read_behavior(*step));
    } else if (type == "ByteLevel") {
      if (std::exchange(spells_bytes, true)) refuse("repeated pre-tokenizer", type);
      if (flag(*step, "add_prefix_space", true)) steps.emplace_back(PreTokenizer::EnsurePrefix{" "});
      if (flag(*step, "use_regex", true)) split(Pattern::regex(kGpt2Words), Behavior::kIsolated);
      steps.emplace_back(PreTokenizer::SpellBytes{});
    } else if (type == "Metaspace") {
      const Metaspace space = read_metaspace(*step);
      steps.emplace_back(PreTokenizer::ReplaceSpaces{space.marker});
      if (space.prepends) steps.emplace_back(PreTokenizer::EnsurePrefix{space.marker, space.only_at_start});
      if (flag(*step, "split", true)) split(Pattern::literal(space.marker), Behavior::kMergedWithNext);
    } else {
      refuse("pre-tokenizer", type);
    }
  }
  return {std::move(steps)};
}

// Puts a TemplateProcessing step's tokens for a single text around `inner`.
Frame apply_template(const Json& step, const Frame& inner) {
  Frame frame;
  int texts = 0;
  for (const Json& piece : step.at("single")) {
    std::vector<Token>& side = texts == 0 ? frame.before : frame.after;
    if (piece.contains("Sequence")) {
      if (++texts > 1) break;
      frame.before.insert(frame.before.end(), inner.before.begin(), inner.before.end());
      frame.after = inner.after;
    } else {
      const Json& special = step.at("special_tokens").at(text_of(piece.at("SpecialToken"), "id"));
      for (const Json& id : special.at("ids")) side.push_back(read_id(id));
    }
    if (side.size() > kMaxFrameTokens) fail("the post-processor adds more than {} tokens", kMaxFrameTokens);
  }
  if (texts != 1) fail("the post-processor's template must hold the text exactly once");
  return frame;
}

Frame read_post_processor(const Json& part) {
  Frame frame;
  for (const Json* step : steps_of(part, "processors")) {
    const std::string& type = text_of(*step, "type");
    if (type == "TemplateProcessing") {
      frame = apply_template(*step, frame);
    } else if (type != "ByteLevel") {  // Which only adjusts offsets.
      refuse("post-processor", type);
    }
  }
  return frame;
}

Decoder read_decoder(const Json& part) {
  Decoder decoder;
  bool fused = false;  // Whether the steps so far have joined the tokens into one text.
  for (const Json* step : steps_of(part, "decoders")) {
    const std::string& type = text_of(*step, "type");
    const bool first = !fused && !decoder.byte_fallback && decoder.space_marker.empty();
    if (type == "ByteLevel" && first) {
      decoder.byte_level = fused = true;
    } else if (type == "Replace" && first && text_of(*step, "content") == " " &&
               step->at("pattern").contains("String")) {
      decoder.space_marker = text_of(step->at("pattern"), "String");
    } else if (type == "Metaspace" && first) {
      const Metaspace space = read_metaspace(*step);
      decoder.space_marker = space.marker;
      if (space.prepends) decoder.opening = Decoder::Opening::kDropSpaceMarkers;
    } else if (type == "ByteFallback" && !fused) {
      decoder.byte_fallback = true;
    } else if (type == "Fuse") {
      fused = true;
    } else if (type == "Strip" && fused && decoder.opening == Decoder::Opening::kKeep &&
               text_of(*step, "content") == " " && read_id(step->at("start")) == 1 && read_id(step->at("stop")) == 0) {
      decoder.opening = Decoder::Opening::kDropOneSpace;
    } else {
      fail("the decoder {:?} is not supported, or not with these settings or in this place", type.substr(0, 80));
    }
  }
  return decoder;
}

// A merge is ["left", "right"], or "left right" in older files.
void read_merge(JsonCursor& cursor, MergeList& merges) {
  const auto add = [&](std::string_view token) {
    merges.text += token;
    return static_cast<uint32_t>(token.size());
  };
  if (cursor.accept('[')) {
    const uint32_t left = add(cursor.read_string());
    cursor.expect(',');
    merges.sizes.push_back({left, add(cursor.read_string())});
    cursor.expect(']');
    return;
  }
  const std::string_view line = cursor.read_string();
  if (line.starts_with("#version")) return;
  const size_t space = line.find(' ');
  if (space == std::string_view::npos) fail("the merge {:?} is not two tokens", line.substr(0, 80));
  merges.sizes.push_back({add(line.substr(0, space)), add(line.substr(space + 1))});
}

void read_model_setting(const std::string& key, const Json& value, ModelOptions& options) {
  if (value.is_null()) return;
  if (key == "type" && value.get_ref<const std::string&>() != "BPE")
    refuse("model", value.get_ref<const std::string&>());
  if (key == "unk_token") value.get_to(options.unk_token);
  if (key == "fuse_unk") value.get_to(options.fuse_unk);
  if (key == "byte_fallback") value.get_to(options.byte_fallback);
  if (key == "ignore_merges") value.get_to(options.ignore_merges);
  const bool affix = key == "continuing_subword_prefix" || key == "end_of_word_suffix";
  if ((affix && !value.get_ref<const std::string&>().empty()) || (key == "dropout" && value.get<double>() != 0)) {
    refuse("BPE setting", key);
  }
}

void read_model(JsonCursor& cursor, Description& out) {
  cursor.read_object([&](std::string_view name) {
    const std::string key(name);
    if (key == "vocab") {
      cursor.read_object([&](std::string_view text) { out.tokens.set(cursor.read_index(kMaxTokens), text); });
    } else if (key == "merges") {
      cursor.read_array([&] { read_merge(cursor, out.merges); });
    } else {
      read_model_setting(key, parse_json(cursor.skip_value(), "a setting of the model"), out.model_options);
    }
  });
}

void read_part(const std::string& key, JsonCursor& cursor, Description& out) {
  if (key == "model") return read_model(cursor, out);
  const Json part = parse_json(cursor.skip_value(), strformat("{:?}", key));
  if (key == "added_tokens") out.added_tokens = read_added_tokens(part);
  if (key == "normalizer") out.normalizer = read_normalizer(part);
  if (key == "pre_tokenizer") out.pre_tokenizer = read_pre_tokenizer(part);
  if (key == "post_processor") out.frame = read_post_processor(part);
  if (key == "decoder") out.decoder = read_decoder(part);
}

}  // namespace

Description read_description(std::string_view tokenizer_json) {
  Description out;
  JsonCursor cursor(tokenizer_json);
  cursor.read_object([&](std::string_view name) {
    const std::string key(name);
    try {
      read_part(key, cursor, out);
    } catch (const Json::exception& error) {
      const std::string_view message = error.what();
      fail("{:?} is malformed: {}", key, message.substr(message.find("] ") + 2, 200));
    }
  });
  cursor.expect_end();
  if (out.tokens.size() == 0) fail("there is no vocabulary");
  if (!out.decoder.byte_level && out.decoder.space_marker.empty()) {
    fail("a tokenizer with no ByteLevel, Metaspace or Replace decoder is not supported");
  }
  return out;
}

}  // namespace stretto::bpe
