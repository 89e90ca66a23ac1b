#include "text/tokenizer.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text_file.h"
#include "text/bpe/description.h"
#include "text/bpe/marks.h"
#include "text/text_stream.h"
#include "text/utf8.h"

namespace stretto {
namespace {

bpe::Vocabulary index_contents(std::span<const bpe::AddedToken> tokens) {
  bpe::TokenStrings texts;
  for (const bpe::AddedToken& token : tokens) texts.set(token.id, token.content);
  return bpe::Vocabulary(std::move(texts));
}

// For the added tokens that are searched for after normalization, or for the others.
bpe::AddedTokenFinder make_finder(const bpe::Description& description, bool normalized) {
  std::vector<bpe::AddedToken> chosen;
  for (const bpe::AddedToken& token : description.added_tokens) {
    if (token.normalized != normalized) continue;
    chosen.push_back(token);
    if (normalized) chosen.back().content = description.normalizer.normalize({token.content}).text;
  }
  return bpe::AddedTokenFinder(std::move(chosen));
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(bpe::Description description)
      : added(index_contents(description.added_tokens)),
        raw_finder(make_finder(description, false)),
        normalized_finder(make_finder(description, true)),
        normalizer(std::move(description.normalizer)),
        pre_tokenizer(std::move(description.pre_tokenizer)),
        model(std::move(description.tokens), description.merges, std::move(description.model_options)),
        frame(std::move(description.frame)),
        decoder(std::move(description.decoder)),
        special(std::max(added.texts().size(), model.vocabulary().texts().size())),
        control(special.size()) {
    for (const bpe::AddedToken& token : description.added_tokens) {
      added_texts.set(token.id, token.normalized ? normalizer.normalize({token.content}).text : token.content);
      special[token.id] = token.special;
      control[token.id] = token.is_control();
    }
    for (Token token = 0; token < std::ssize(special); ++token) bytes.set(token, decoder.bytes(text(token), false));
    for (const std::vector<Token>* side : {&frame.before, &frame.after}) {
      for (const Token token : *side) {
        if (text(token).empty()) fail("the post-processor adds token {}, which is not in the vocabulary", token);
      }
    }
  }

  // What the decoder is given.
  std::string_view text(Token token) const {
    const std::string_view content = added_texts[token];
    return content.empty() ? model.vocabulary().texts()[token] : content;
  }

  bpe::Vocabulary added;
  bpe::TokenStrings added_texts;  // Normalized where the token asks for it.
  bpe::AddedTokenFinder raw_finder;
  bpe::AddedTokenFinder normalized_finder;
  bpe::Normalizer normalizer;
  bpe::PreTokenizer pre_tokenizer;
  bpe::Model model;
  bpe::Frame frame;
  bpe::Decoder decoder;
  std::vector<bool> special;  // By id, as are the next two.
  std::vector<bool> control;
  bpe::TokenStrings bytes;
};

Tokenizer::Tokenizer(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

Tokenizer Tokenizer::load(const std::filesystem::path& tokenizer_json) {
  const std::string json_text = read_text_file(tokenizer_json);
  try {
    return parse(json_text);
  } catch (const Error& error) {
    fail("{}: {}", tokenizer_json.string(), error.what());
  }
}

Tokenizer Tokenizer::parse(std::string_view json_text) {
  return Tokenizer(std::make_unique<const Parts>(bpe::read_description(json_text)));
}

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  std::vector<Token> tokens = encode(MarkedText{std::string(text)});
  if (add_special_tokens) {
    tokens.insert(tokens.begin(), parts_->frame.before.begin(), parts_->frame.before.end());
    tokens.insert(tokens.end(), parts_->frame.after.begin(), parts_->frame.after.end());
  }
  return tokens;
}

std::vector<Token> Tokenizer::encode(const MarkedText& text) const {
  if (const size_t valid = valid_utf8_size(text.text); valid < text.text.size()) {
    reject("the text is not valid UTF-8 at byte {}", valid);
  }
  std::vector<Token> tokens;
  // A control token that the finders pass over may be in the model's vocabulary too, and must not come back by merging.
  const std::vector<bool> nothing;
  bpe::WordEncoder words(parts_->model, text.untrusted.empty() ? nothing : parts_->control);
  const bpe::PreTokenizer::Visitor encode_word = [&](std::string_view word) { words.append(word, tokens); };

  for (const bpe::Stretch& outer : parts_->raw_finder.split(text)) {
    MarkedText piece;
    bpe::append_slice(piece, text, outer.text);
    piece = parts_->normalizer.normalize(std::move(piece));
    for (const bpe::Stretch& inner : parts_->normalized_finder.split(piece)) {
      const bool at_start = outer.text.begin == 0 && inner.text.begin == 0;
      parts_->pre_tokenizer.for_each_word(bpe::slice(piece.text, inner.text), at_start, encode_word);
      if (inner.token != kNoToken) tokens.push_back(inner.token);
    }
    if (outer.token != kNoToken) tokens.push_back(outer.token);
  }
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool skip_special_tokens) const {
  TextStream stream(*this, skip_special_tokens);
  std::string text;
  for (const Token token : tokens) text += stream.push(token);
  text += stream.flush();
  return text;
}

std::string_view Tokenizer::bytes(Token token) const { return parts_->bytes[token]; }

std::string Tokenizer::opening_bytes(Token token) const { return parts_->decoder.bytes(parts_->text(token), true); }

std::optional<Token> Tokenizer::find(std::string_view token_text) const {
  for (const bpe::Vocabulary* vocabulary : {&parts_->added, &parts_->model.vocabulary()}) {
    if (const Token token = vocabulary->find(token_text); token != kNoToken) return token;
  }
  return std::nullopt;
}

bool Tokenizer::is_special(Token token) const { return token >= 0 && token < size() && parts_->special[token]; }

int Tokenizer::size() const { return parts_->bytes.size(); }

}  // namespace stretto
