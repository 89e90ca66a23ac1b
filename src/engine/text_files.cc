#include "engine/text_files.h"

#include "base/json.h"

namespace stretto {

TextFiles load_text_files(const ModelFiles& files, const EngineOptions& /*options*/) {
  TextFiles text{Tokenizer::load(files.folder / "tokenizer.json"), ChatTemplate::load(files.folder)};
  text.syntax = ReplySyntax::detect(text.tokenizer, text.chat_template ? text.chat_template->source() : "");
  const Json eos = files.optional_config("tokenizer_config.json").json().value("eos_token", Json());
  const Json name = eos.is_object() ? eos.value("content", Json()) : eos;
  if (name.is_string()) text.eos = text.tokenizer.find(name.get<std::string>()).value_or(kNoToken);
  return text;
}

}  // namespace stretto
