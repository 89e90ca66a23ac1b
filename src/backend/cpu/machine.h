#pragma once

#include <string_view>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/cpu/memory.h"
#include "backend/cpu/thread_pool.h"
#include "backend/options.h"

namespace stretto::cpu {

// What every op runs on.
struct Machine {
  // Refuses the options that the CPU cannot honour.
  Machine(const BackendOptions& options, std::string_view simd_target);

  HeadLayout head_layout(const AttentionShape& shape) const { return {shape.head_size, kv_type}; }

  const FloatType kv_type;
  const Kernels kernels;
  ThreadPool pool;
  std::vector<Scratch> thread_scratch;  // For the length of one task.
};

// How many threads BackendOptions::threads stands for.
int thread_count(int requested);

}  // namespace stretto::cpu
