#include "engine/text_files.h"

#include "base/error.h"
#include "base/home.h"
#include "base/json.h"
#include "base/text_file.h"
#include "checkpoint/gguf/model.h"

namespace stretto {
namespace {

// The first of: the user's, the adapter's, the model's.
std::optional<ChatTemplate> load_chat_template(const ModelFiles& files, const Config& tokenizer_config,
                                               const EngineOptions& options) {
  if (!options.chat_template.empty()) {
    const std::filesystem::path file = expand_home(options.chat_template);
    const std::filesystem::path config = files.path_of("tokenizer_config.json");
    return config.empty() ? ChatTemplate(read_text_file(file), tokenizer_config.json())
                          : ChatTemplate::load_file(file, config.parent_path());
  }
  if (files.adapter) {
    if (std::optional<ChatTemplate> own = ChatTemplate::load(files.adapter->folder)) return own;
  }
  if (!files.gguf) return ChatTemplate::load(files.folder);
  const Config& metadata = files.gguf->header().metadata;
  const auto source = metadata.find<std::string>("tokenizer.chat_template");
  if (!source) return std::nullopt;
  return ChatTemplate(*source, tokenizer_config.json(), metadata.find<std::string>("tokenizer.chat_template.tool_use"));
}

}  // namespace

Tokenizer load_tokenizer(const ModelFiles& files) {
  if (const std::filesystem::path file = files.path_of("tokenizer.json"); !file.empty()) return Tokenizer::load(file);
  const std::string description = gguf::make_tokenizer_json(*files.gguf);
  try {
    return Tokenizer::parse(description);
  } catch (const Error& error) {
    fail("the tokenizer in {}: {}", files.gguf->name(), error.what());
  }
}

TextFiles load_text_files(const ModelFiles& files, const EngineOptions& options) {
  const Config config = files.optional_config("tokenizer_config.json");
  TextFiles text{load_tokenizer(files), load_chat_template(files, config, options)};
  text.syntax = ReplySyntax::detect(text.tokenizer, text.chat_template ? text.chat_template->source() : "");
  const Json eos = config.json().value("eos_token", Json());
  const Json name = eos.is_object() ? eos.value("content", Json()) : eos;
  if (name.is_string()) text.eos = text.tokenizer.find(name.get<std::string>()).value_or(kNoToken);
  return text;
}

}  // namespace stretto
