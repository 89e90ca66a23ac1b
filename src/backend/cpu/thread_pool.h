#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace stretto::cpu {

// Threads that stay warm between the ops of a pass. The caller is thread 0.
//
// Each thread starts on its own consecutive share of the tasks, so that it streams through memory, and then takes from
// the others' shares. Nothing waits for a thread that has not started: on a busy machine the caller does all the work.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for each task in [0, tasks). `work` is a rough count of the numbers that all of them
  // touch; too little of it stays on this thread.
  template <class Body>
  void run(int tasks, int64_t work, const Body& body) {
    if (tasks < 2 || work < kMinSharedWork || size() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
    } else {
      share(tasks, &body,
            [](const void* closure, int task, int thread) { (*static_cast<const Body*>(closure))(task, thread); });
    }
  }

 private:
  using Call = void (*)(const void* closure, int task, int thread);

  static constexpr int64_t kMinSharedWork = 1 << 15;  // About what handing work over costs.

  struct alignas(128) Share {
    std::atomic<int> next = 0;
    int end = 0;
    std::atomic<bool> working = false;  // Whether this share's thread may be looking at the job.
  };

  void share(int tasks, const void* closure, Call call);
  void take_tasks(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;

  alignas(128) std::atomic<uint64_t> open_job_ = 0;  // The job's number, or 0 between jobs.
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_ = false;

  alignas(128) uint64_t jobs_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  uint64_t wake_calls_ = 0;     // Under mutex_.
  std::exception_ptr failure_;  // Likewise, while a job is open.
};

}  // namespace stretto::cpu
