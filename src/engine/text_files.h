// What a checkpoint holds for turning text into tokens and back.
#pragma once

#include <optional>

#include "engine/open_model.h"
#include "text/chat_template.h"
#include "text/reply_parser.h"
#include "text/tokenizer.h"

namespace stretto {

struct TextFiles {
  Tokenizer tokenizer;
  std::optional<ChatTemplate> chat_template;
  ReplySyntax syntax;
  Token eos = kNoToken;
};

Tokenizer load_tokenizer(const ModelFiles& files);
TextFiles load_text_files(const ModelFiles& files, const EngineOptions& options);

}  // namespace stretto
