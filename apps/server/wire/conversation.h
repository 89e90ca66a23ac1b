// Builds the engine's `messages`, which have the form of OpenAI's chat API, for protocols that have another form.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "server/wire/fields.h"

namespace stretto::server {

using Parts = Json::array_t;

Json text_part(std::string text);
Json image_part(std::string url);

// A tool as the engine takes it. `tool` has its name, description and `strict`, and its schema under `schema_name`.
Json function_tool(Fields& tool, const char* schema_name);

// The `tool_choice` that forces a call of this function.
Json named_function(const std::string& name);

class Conversation {
 public:
  void add_message(std::string role, Parts content);

  // Adds to the last message if that has the same role.
  void add_part(const std::string& role, Json part);

  // Together with its text, these make up one message of the assistant, which begins with the thought.
  void add_thought(const std::string& text);
  void add_call(const std::string& id, const std::string& name, Json arguments);

  void add_result(std::string call_id, Parts content);

  // Whether the last message is the assistant's, with text and no call.
  bool ends_with_answer() const;

  Json release() &&;

 private:
  struct Message {
    std::string role;
    Parts content;
    std::string thought;
    Json::array_t calls;
    std::string call_id;  // That a result belongs to.
  };

  Message& last_of(const std::string& role);

  std::vector<Message> messages_;
};

}  // namespace stretto::server
