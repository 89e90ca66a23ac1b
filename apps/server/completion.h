// The driver of every protocol: it takes one call from its submission to its last byte.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/metrics.h"
#include "server/wire/wire_format.h"

namespace stretto::server {

// What nginx logs for a client that has left.
inline constexpr int kClientClosedRequest = 499;

[[noreturn]] void throw_client_left();

// Its thread sleeps until the engine has news or the client leaves. Destroying it cancels the choices that still run.
class Completion {
 public:
  // Submits every choice, or throws. The preparation stops once `abandoned` says yes.
  Completion(EngineCore& engine, Metrics& metrics, Call call, Client client, std::function<bool()> abandoned);
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;
  ~Completion();

  // These two throw what a choice failed with, or an HttpError if the client leaves first.
  Json whole();
  void stream(const Send& send);

  // Ends a stream with an error.
  void send_failure(const HttpError& error, const Send& send);

  // Counts and timings for the log, without any text.
  std::string summary() const;

 private:
  // Shared with the scheduler's thread, which may go on calling for a moment after the completion is gone.
  struct News {
    Signal signal;
    std::atomic<bool> wants_events = true;  // Otherwise only the first tokens and the end of a choice raise the signal.
  };

  void wait(Deadline deadline);
  void read_events(EventStream* out);
  void count_tokens(int choice, std::span<const OutputToken> tokens);
  void end_choice(int choice);

  Metrics& metrics_;
  std::unique_ptr<WireFormat> format_;
  int choices_per_prompt_;
  Client client_;
  Clock::time_point arrival_ = Clock::now();
  std::optional<Clock::time_point> first_token_;
  std::shared_ptr<News> news_ = std::make_shared<News>();
  std::vector<Generation> generations_;
  std::vector<bool> has_tokens_;
  Outcome outcome_;
  EventStream unsent_;
  int unfinished_ = 0;
};

}  // namespace stretto::server
