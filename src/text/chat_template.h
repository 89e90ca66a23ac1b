#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "text/marked_text.h"

namespace stretto {

// A checkpoint's Jinja chat template, rendered as transformers renders it. Safe to share between threads.
class ChatTemplate {
 public:
  // Looks in chat_template.jinja, chat_template.json and tokenizer_config.json; nullopt if the folder has no template.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder);

  // The template in `file`, with the special tokens of the checkpoint in `folder`.
  static ChatTemplate load_file(const std::filesystem::path& file, const std::filesystem::path& folder);

  // Of `tokenizer_config`, which may be null, the entries named like "bos_token" become variables. `tool_use` is a
  // second template, for requests that have tools. A syntax error is a failure with its line.
  ChatTemplate(std::string source, const Json& tokenizer_config,
               const std::optional<std::string>& tool_use = std::nullopt);

  // `tools` is null for none. `variables` is null or an object such as {"enable_thinking": false}, in which
  // add_generation_prompt defaults to true. Messages that the template refuses or fails on are an invalid argument.
  // Whatever comes from a message whose role is not system, developer or assistant is marked as untrusted.
  MarkedText render(const Json& messages, const Json& tools, const Json& variables) const;

  // The text of the template, followed by that of the one for tools if there is one.
  const std::string& source() const;

  // Whether the template takes a message's content as a list of parts.
  bool iterates_content() const;

 private:
  struct Parts;
  explicit ChatTemplate(std::shared_ptr<const Parts> parts);
  std::shared_ptr<const Parts> parts_;
};

}  // namespace stretto
