// The engine with typed requests. The public Engine wraps it, and the server uses it directly.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "engine/request/request.h"
#include "stretto/engine.h"

namespace stretto {

struct Submission {
  // Each request runs this many times. Choice i has the request's seed plus i.
  int choices = 1;

  // Asked now and then while the requests are prepared. If it says yes, `submit` throws kBusy. Optional.
  std::function<bool()> abandoned;

  // Called on the scheduler's thread after any of the generations got an event or came to its end. The flag marks its
  // first tokens and its end. It must be quick, and must stay valid for as long as they run. Optional.
  std::function<void(bool is_first_or_last)> on_change;
};

// Any thread may call any function.
class EngineCore {
 public:
  explicit EngineCore(const EngineOptions& options);
  ~EngineCore();

  // Takes a JSON object of inputs and options. It is quick, and does not look into the inputs.
  Request read(Json fields) const;

  // Takes places in the queue, or throws kBusy, and only then prepares each request, once for all its choices. Either
  // all are submitted or none is. The generations come request by request.
  std::vector<Generation> submit(std::span<const Request> requests, const Submission& submission = {});

  // They are known from the submission on.
  static std::span<const int32_t> prompt_tokens(const Generation& generation);

  std::vector<int32_t> tokenize(const Request& request) const;
  std::string detokenize(std::span<const int32_t> tokens) const;
  std::string_view token_bytes(int32_t token) const;

  const ModelInfo& info() const;
  EngineLoad load() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace stretto
