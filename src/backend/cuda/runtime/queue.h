// Ops record their launches here, and `submit` starts them: as a CUDA graph if the same list has come before.
//
// Two lists are the same when their kernels, grids and argument bytes are. So whatever changes from token to token
// (lengths, page tables, tokens) belongs in staged memory, not in an argument or a grid.
//
// Kernels overlap on sm_90. Each must call `await_inputs` (ptx.cuh) before it writes global memory or reads any that
// a kernel writes; weights and staged memory may be read before.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>

#include "backend/cuda/runtime/arena.h"
#include "backend/cuda/runtime/device.h"
#include "backend/cuda/runtime/launch_list.h"
#include "backend/scoring.h"

namespace stretto::cuda {

class Launcher;

inline constexpr int kMaxScores = 1 << 16;  // Before one `submit`.
inline constexpr int kCounters = 1 << 23;
inline constexpr int kMaxExperts = 1 << 16;

class Queue {
 public:
  Queue(Device device, bool profile);
  ~Queue();

  const Device& device() const { return device_; }
  cudaStream_t stream() const;  // For work outside a pass.

  // `name` is a literal, for profiles and errors. The limit on dynamic shared memory is raised as needed.
  template <class... Parameters>
  void launch(const char* name, void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes,
              std::type_identity_t<Parameters>... arguments) {
    launch_clusters(1, name, kernel, grid, block, shared_bytes, arguments...);
  }

  // On Hopper, each `cluster_blocks` consecutive blocks run at the same time and reach each other's shared memory.
  template <class... Parameters>
  void launch_clusters(int cluster_blocks, const char* name, void (*kernel)(Parameters...), dim3 grid, dim3 block,
                       int shared_bytes, std::type_identity_t<Parameters>... arguments) {
    launches_.add({name, reinterpret_cast<const void*>(kernel), grid, block, shared_bytes, cluster_blocks});
    (launches_.add_argument(arguments), ...);
  }

  LaunchList& recorded() { return launches_; }

  // Memory that the host fills now and kernels read until `wait`. Its size is rounded up to a power of two, so that
  // later addresses stay put while a table grows.
  Arena::Block take_input_memory(size_t bytes);

  template <class T>
  const T* upload_input(std::span<const T> host) {
    const Arena::Block block = take_input_memory(host.size_bytes());
    if (!host.empty()) std::memcpy(block.host, host.data(), host.size_bytes());
    return reinterpret_cast<const T*>(block.device);
  }

  // kCounters integers for blocks to meet at. They are zero before an op, and the op leaves them so.
  int* counters() const { return reinterpret_cast<int*>(counters_.get()); }

  // kMaxExperts more for a layer of experts, each expert's rows first. The layer's last kernel clears them.
  int* expert_loads() const { return counters() + kCounters; }

  // Device memory for the scores [first, first + count) that `wait` returns.
  Score* claim_scores(int first, int count);
  const Score* scores() const { return reinterpret_cast<const Score*>(scores_.get()); }

  // Is called between ops. Starts the first launches of a pass once there are enough of them to keep the device busy
  // while the host records the rest.
  void start_early();

  void submit();
  std::span<const Score> wait();
  void abandon() noexcept;

 private:
  friend class Workspace;

  void start_recorded();
  void recover() noexcept;

  Device device_;
  std::unique_ptr<Launcher> launcher_;
  LaunchList launches_;
  Arena staging_;
  Arena workspace_;
  Buffer counters_;
  Buffer scores_;
  Buffer host_scores_;
  int score_count_ = 0;
  bool running_ = false;  // Whether launches have started since the last `wait`.
};

// Uninitialized device memory for the launches that are recorded while this lives. Workspaces nest.
class Workspace {
 public:
  explicit Workspace(Queue& queue) : arena_(queue.workspace_), start_(arena_.top()) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { arena_.rewind(start_); }

  template <class T>
  T* take(size_t count) {
    return reinterpret_cast<T*>(arena_.take(count * sizeof(T)).device);
  }

  Rows take_rows(int count, int width, Element element) {
    const int stride = round_up(width, 8);
    return {take<std::byte>(element_bytes(element) * count * stride), count, width, stride, element};
  }

 private:
  Arena& arena_;
  size_t start_;
};

}  // namespace stretto::cuda
