// A method of generation, as the engine sees it. Each is defined in its decoder's file, and listed in methods.cc.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "decode/decoder.h"
#include "stretto/result.h"

namespace stretto {

using Statistics = std::map<std::string, Statistic>;

// What a method's statistics are made from.
struct Outcome {
  const Sequence& sequence;
  const TargetTraits& target;
  double generation_seconds = 0;
};

struct Method {
  std::string_view id;       // By which a family lists it.
  std::string_view name;     // As users see it, in the statistics and the model's description.
  std::string_view mode;     // The `generation_mode` that asks for it.
  std::string_view variant;  // Tells it from the family's usual method of that mode; empty for that one.

  std::unique_ptr<Decoder> (*make)(const DecodeContext& context, Sequence& sequence) = nullptr;

  // The rows that a request may need in every pass after its prefill.
  int (*rows_per_pass)(const Settings& settings, const TargetTraits& target) = nullptr;

  // What a request of `length` tokens takes from the cache pool besides the target's KV, if it is prefilled in chunks
  // of `chunk_rows`.
  size_t (*extra_bytes)(const Settings& settings, const DecodeContext& context, int length, int chunk_rows) = nullptr;

  // Adds the statistics that are its own.
  void (*report)(const Outcome& outcome, Statistics& stats) = nullptr;

  // The names of the further ways in which it can run on this model, such as its drafters; may be null.
  std::vector<std::string> (*more_names)(const TargetTraits& target, const DraftModel* draft_model) = nullptr;

  bool prefill_gives_token = true;  // Whether the last pass of a prefill picks the first token of the reply.
};

const Method& find_method(std::string_view id);

// As ModelInfo lists them.
std::vector<std::string> method_names(const Target& target, const DraftModel* draft_model);

inline std::unique_ptr<Decoder> make_decoder(const DecodeContext& context, Sequence& sequence) {
  return sequence.settings().method->make(context, sequence);
}

// For statistics: 0 if there is no whole.
inline double ratio(double part, double whole) { return whole > 0 ? part / whole : 0; }

}  // namespace stretto
