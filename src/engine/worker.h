// The thread that steps a scheduler, and the way to it from other threads.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/scheduler.h"

namespace stretto {

class Worker {
 public:
  // `max_queue` bounds the requests beyond those that can run; 0 is no limit.
  Worker(LoadedModel& model, const SchedulerOptions& options, int max_queue);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();  // Cancels what has not ended.

  // Places in the queue, held while their requests are prepared. The constructor throws kBusy if there are too few.
  class Places {
   public:
    Places(Worker& worker, int count);
    Places(const Places&) = delete;
    Places& operator=(const Places&) = delete;
    ~Places();

    // Fills the places with the jobs of one call.
    void submit(std::vector<std::shared_ptr<Job>> jobs);

   private:
    Worker& worker_;
    int count_;
  };

  EngineLoad load();

 private:
  void run();

  Scheduler scheduler_;  // Only the thread's.
  int capacity_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::shared_ptr<Job>> inbox_;
  EngineLoad load_;  // As of the last step.
  int preparing_ = 0;
  uint64_t calls_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace stretto
