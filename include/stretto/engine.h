// Stretto's C++ API.
//
//   stretto::Engine engine({.model = "HuggingFaceTB/SmolLM2-135M-Instruct"});
//   stretto::Generation generation = engine.submit(R"({"messages": [{"role": "user", "content": "Hi"}]})");
//   while (const auto event = generation.next()) std::cout << event->added.text;
//
// Failures are thrown as stretto::Error.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stretto/error.h"
#include "stretto/result.h"

namespace stretto {

// Reports a download or a conversion. An exception thrown from it stops the work and reaches the caller.
using Progress = std::function<void(std::string_view file, uint64_t done_bytes, uint64_t total_bytes)>;

struct EngineOptions {
  std::string model;              // A folder or a Hub name.
  std::string draft_model;        // Likewise; optional.
  std::string revision;           // Of `model` on the Hub.
  std::string device = "auto";    // Or "cpu", "cuda".
  int threads = 0;                // On the CPU; 0 is one per core.
  std::string quantize = "none";  // Or "fp8", "int8", "int4": converts the weights while loading.
  int max_context = 0;            // Prompt plus reply, in tokens; 0 is the model's.
  int parallel = 0;               // How many requests run at once; 0 chooses by the device, method and memory.
  int max_queue = 0;              // With this many waiting, `submit` throws kBusy; 0 is no limit.
  uint64_t cache_bytes = 0;       // The most that the KV cache may take; 0 is what the device has left.
  bool prefix_cache = true;
  Progress on_progress;

  // Options, as JSON, for the requests that leave them unset. Each is passed over where it does not apply.
  std::string request_defaults = "{}";

  std::string kv_cache = "auto";     // Or the format of the KV cache: "f32", "f16", "bf16" or "fp8".
  std::string activations = "auto";  // Or "fp8", for FP8 arithmetic on FP8 weights.
  std::string draft_quantize;        // As `quantize`, for the draft model; empty follows `quantize`.
  std::string calibration;           // A text file for "int4-calibrated"; empty lets the model write its own.
  std::string adapter;               // A LoRA to merge into the weights: a folder or a Hub name.
  std::string chat_template;         // A Jinja file to use in place of the checkpoint's template.
  bool lenient = false;              // Warn of an option that a request's method has no use for, and do not refuse it.
};

struct ModelInfo {
  std::string name;
  std::string family;                // The checkpoint's model_type.
  std::vector<std::string> methods;  // "plain", "ngram", "self", "diffusion", "turbo", "dflash", "eagle3", "mtp".
  std::string device;
  int layers = 0;
  int hidden_size = 0;
  int vocab_size = 0;
  int max_context = 0;
  bool takes_images = false;
  uint64_t parameters = 0;
  uint64_t weight_bytes = 0;
  uint64_t cache_bytes_per_token = 0;  // Sliding layers included, though they keep only their window.
  int parallel = 0;                    // How many requests run at once; 0 for a model that is not loaded.
  uint64_t free_bytes = 0;             // What the device has free for the model; 0 for a model that is loaded.
  bool fits = true;                    // Whether that holds the weights and a KV cache for the context.
  int full_context = 0;  // What `max_context` would be with enough memory; 0 for a model that is not loaded.
};

std::string to_json(const ModelInfo& info);

struct EngineLoad {
  int waiting = 0;
  int running = 0;
  uint64_t passes = 0;  // Since the start, as are the preemptions.
  uint64_t preemptions = 0;
  uint64_t cache_bytes_limit = 0;
  uint64_t cache_bytes_used = 0;    // By requests and the prefix cache together.
  uint64_t cache_bytes_prefix = 0;  // Held by the prefix cache, which may share some of it with running requests.
  std::string failure;              // Why the device can run no more passes; empty while it can.
};

// A submitted request. Destroying it cancels the request. One thread may read it while any other cancels.
class Generation {
 public:
  class State;
  explicit Generation(std::shared_ptr<State> state);
  Generation(Generation&& other) noexcept;
  Generation& operator=(Generation&& other) noexcept;
  ~Generation();

  // Waits for the next event; nothing once all have been read. A reader that lags gets them merged, and slows nobody.
  std::optional<Event> next();

  // Waits up to `timeout`, and tells whether `next` would now return at once.
  bool ready(std::chrono::milliseconds timeout);

  // Waits up to `timeout` for the end, undisturbed by events, and tells whether it has come.
  bool ended(std::chrono::milliseconds timeout);

  // Waits for the end. Throws if the request failed while running.
  const Result& result();

  // The request ends soon, with what it has so far.
  void cancel();

 private:
  friend class EngineCore;

  std::shared_ptr<State> state_;
};

// A loaded model and the thread that runs its requests in shared passes. Any thread may call any function.
class Engine {
 public:
  explicit Engine(const EngineOptions& options);
  Engine(Engine&& other) noexcept;
  Engine& operator=(Engine&& other) noexcept;
  ~Engine();  // Cancels what is still running.

  // `request` is a JSON object: one of `messages`, `prompt` and `prompt_token_ids`, and any request_options().
  // It is checked, rendered and tokenized before this returns, so a bad request throws here and costs no pass.
  Generation submit(std::string_view request);

  // The tokens that `submit` would take as the prompt of this request.
  std::vector<int32_t> tokenize(std::string_view request) const;
  std::string detokenize(std::span<const int32_t> tokens) const;
  std::string_view token_bytes(int32_t token) const;  // May be part of a character.

  const ModelInfo& info() const;
  EngineLoad load() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// What Engine::info would say, without fetching or loading the weights. Throws if the model or its drafter would be
// refused, except for a lack of memory.
ModelInfo inspect(const EngineOptions& options);

// Writes options.model, quantized as options.quantize says, to a new folder in a published layout.
void write_quantized_model(const EngineOptions& options, const std::string& folder);

std::string_view version();

}  // namespace stretto
