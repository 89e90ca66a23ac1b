// A request as the scheduler sees it.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <optional>

#include "decode/method.h"
#include "decode/sequence.h"

namespace stretto {

using Clock = std::chrono::steady_clock;

inline double seconds_between(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

// Only `cancelled` may be touched from another thread than the scheduler's.
class Job : public Listener {
 public:
  Job(Settings settings, Prompt prompt)
      : sequence(std::move(settings), std::move(prompt), *this), stable_length(sequence.size()) {}

  // At admission, and again after each preemption.
  virtual std::unique_ptr<Decoder> start(const DecodeContext& context) { return make_decoder(context, sequence); }

  // Tells whoever waits for the job what its passes have added. This follows each pass, before the next one ends.
  virtual void wake_reader() noexcept {}

  // Called once. With no error and no finish reason, it was cancelled.
  virtual void on_end(const std::exception_ptr& error) = 0;

  Sequence sequence;
  int stable_length;  // The part of the prompt that later requests are likely to start with.
  uint64_t group =
      0;  // Jobs of one call share a number, and count as one when slots are shared out. 0 is a call of its own.
  std::atomic<bool> cancelled = false;

  int overtaken = 0;  // How often a later job was admitted while this one waited for memory.
  int retries = 0;    // How often it started again after it had failed with the device to itself.

  Clock::time_point submitted = Clock::now();
  std::optional<Clock::time_point> admitted;
  std::optional<Clock::time_point> prefilled;
  int cached_tokens = 0;
  size_t peak_cache_bytes = 0;  // Of all requests, while it ran.
};

}  // namespace stretto
