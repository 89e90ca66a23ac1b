#pragma once

#include <string_view>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/cpu/memory.h"
#include "backend/cpu/thread_pool.h"

namespace stretto::cpu {

// What every op runs on.
struct Machine {
  Machine(int threads, std::string_view simd_target)
      : pool(threads), kernels(select_kernels(simd_target)), thread_scratch(threads) {}

  ThreadPool pool;
  const Kernels kernels;
  std::vector<Scratch> thread_scratch;  // For the length of one task.
};

}  // namespace stretto::cpu
