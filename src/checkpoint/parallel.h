#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <thread>
#include <vector>

namespace stretto {

// Calls `task` for each index below `count`, and passes on an exception once all threads have stopped.
inline void run_in_parallel(int count, const std::function<void(int)>& task) {
  std::atomic<int> next = 0;
  const auto work = [&] {
    for (int index = next++; index < count; index = next++) task(index);
  };
  std::vector<std::future<void>> others;
  const int threads = std::min(count, static_cast<int>(std::thread::hardware_concurrency()));
  for (int i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& other : others) other.get();
}

}  // namespace stretto
