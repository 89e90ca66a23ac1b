#include "engine/worker.h"

#include <limits>

#include "base/error.h"

namespace stretto {

Worker::Worker(LoadedModel& model, const SchedulerOptions& options, int max_queue)
    : scheduler_(model, options),
      capacity_(max_queue > 0 ? options.parallel + max_queue : std::numeric_limits<int>::max()),
      load_(scheduler_.load()),
      thread_([this] { run(); }) {}

Worker::~Worker() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Worker::submit(std::shared_ptr<Job> job) {
  const std::lock_guard lock(mutex_);
  if (load_.waiting + load_.running >= capacity_) {
    throw_error(ErrorKind::kBusy, strformat("the queue is full: {} requests are running or waiting", capacity_));
  }
  inbox_.push_back(std::move(job));
  load_.waiting += 1;
  wake_.notify_one();
}

EngineLoad Worker::load() {
  const std::lock_guard lock(mutex_);
  if (asleep_) load_.cache_bytes_prefix = scheduler_.prefix_cache_bytes();
  return load_;
}

void Worker::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    for (std::shared_ptr<Job>& job : inbox_) scheduler_.add(std::move(job));
    inbox_.clear();
    const uint64_t prefix_bytes = load_.cache_bytes_prefix;
    load_ = scheduler_.load();
    load_.cache_bytes_prefix = std::min(prefix_bytes, load_.cache_bytes_used);
    if (stopping_) break;
    if (scheduler_.idle()) {
      asleep_ = true;
      wake_.wait(lock, [this] { return stopping_ || !inbox_.empty(); });
      asleep_ = false;
    } else {
      lock.unlock();
      scheduler_.step();
      lock.lock();
    }
  }
  scheduler_.cancel_all();
}

}  // namespace stretto
