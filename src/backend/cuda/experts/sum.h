// The last step of a layer of experts. The norms' kernels do it, so that norms that follow can share its launch.
#pragma once

#include "backend/cuda/runtime/queue.h"
#include "backend/routing.h"

namespace stretto::cuda {

// out = the sum, in the order of a row's choices, of weight * results[place]; or out += that.
struct ExpertSum {
  const ExpertChoice* choices = nullptr;  // [rows, top_k].
  int top_k = 0;
  Rows results;  // Any type, padded to whole runs of four columns.
  Rows out;      // F32.
  bool accumulate = false;
  int* counters = nullptr;  // What the layer's other kernels have counted, which this leaves zero.
  int counter_count = 0;
};

void sum_experts(Queue& queue, const ExpertSum& sum);

}  // namespace stretto::cuda
