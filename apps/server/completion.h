// One call to /v1/chat/completions or /v1/completions, from its submission to its last byte.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "server/metrics.h"
#include "server/openai/reply_format.h"

namespace stretto::server {

// Destroying it cancels the choices that still run.
class Completion {
 public:
  // Submits every choice, or throws.
  Completion(Engine& engine, Metrics& metrics, const Call& call, std::string model_name,
             std::function<bool()> client_left);
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;
  ~Completion();

  // Waits for the end. Throws HttpError if the client leaves first.
  Json whole();

  // Sends server-sent events until the end, or until the client leaves.
  void stream(const Send& send);

 private:
  using Clock = std::chrono::steady_clock;

  struct Choice {
    Generation generation;
    ChoiceFormat format;
    int64_t tokens = 0;
    const Result* result = nullptr;  // Once it has ended.
  };

  // Called with an event, or with null when the choice has ended.
  using Reader = std::function<void(Choice& choice, const Event* event)>;

  void read_events(const Reader& reader);
  Usage usage() const;
  Json envelope(Json choices) const;
  Json chunk(Choice& choice, const Event* event) const;

  Metrics& metrics_;
  Endpoint endpoint_;
  WireOptions shape_;
  int choices_per_prompt_;
  std::string model_name_;
  std::function<bool()> client_left_;
  std::string id_;
  int64_t created_;
  Clock::time_point arrival_ = Clock::now();
  std::vector<Choice> choices_;
  int unfinished_ = 0;
  int64_t counted_prompt_tokens_ = 0;  // Only for running usage, which needs them before any result.
};

}  // namespace stretto::server
