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

  void submit(std::shared_ptr<Job> job);
  EngineLoad load();

 private:
  void run();

  Scheduler scheduler_;  // Only the thread's, except while it sleeps.
  int capacity_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::shared_ptr<Job>> inbox_;
  EngineLoad load_;  // As of the last step.
  bool asleep_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace stretto
