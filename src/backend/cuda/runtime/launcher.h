#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "backend/cuda/runtime/device.h"
#include "backend/cuda/runtime/launch_list.h"

namespace stretto::cuda {

// Runs launch lists on one stream, and keeps graphs of those that recur.
class Launcher {
 public:
  // When profiling, kernels run one at a time, and their totals are printed at the end.
  Launcher(const Device& device, bool profile);
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  ~Launcher();

  cudaStream_t stream() const { return stream_.get(); }

  void submit(LaunchList& list);  // Does not wait.

 private:
  template <class T>
  using Handle = std::unique_ptr<T, cudaError_t (*)(T*)>;

  struct Graph {
    std::string list_bytes;
    Handle<CUgraphExec_st> executable;
  };

  struct Total {
    double seconds = 0;
    size_t launches = 0;
  };

  bool recurs(const LaunchList& list);
  void prepare(LaunchList& list);
  void launch(const Launch& launch, bool overlap);
  void launch_all(const LaunchList& list);
  void launch_timed(const LaunchList& list);
  Handle<CUgraphExec_st> capture(const LaunchList& list);

  int shared_bytes_;
  bool overlap_;
  bool profile_;
  Handle<CUstream_st> stream_;
  std::list<Graph> graphs_;    // The last used comes first.
  std::deque<size_t> recent_;  // Hashes of the last lists that had no graph.
  std::unordered_set<const void*> prepared_;
  std::vector<void*> arguments_;
  std::map<std::string_view, Total> totals_;
};

}  // namespace stretto::cuda
