#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <thread>
#include <utility>
#include <vector>

namespace stretto {

// While it lives, `run_in_parallel` on this thread uses at most so many threads; 0 is one for each processor. Weights
// are converted lazily, deep inside a load, which is why the count is not an argument.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads) : outer_(std::exchange(limit, threads)) {}
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;
  ~ThreadLimit() { limit = outer_; }

  static int threads() { return limit > 0 ? limit : static_cast<int>(std::thread::hardware_concurrency()); }

 private:
  static inline thread_local int limit = 0;
  int outer_;
};

// Calls `task` for each index below `count`, and passes on an exception once all threads have stopped.
inline void run_in_parallel(int count, const std::function<void(int)>& task) {
  std::atomic<int> next = 0;
  const auto work = [&] {
    for (int index = next++; index < count; index = next++) task(index);
  };
  std::vector<std::future<void>> others;
  const int threads = std::min(count, ThreadLimit::threads());
  for (int i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& other : others) other.get();
}

}  // namespace stretto
