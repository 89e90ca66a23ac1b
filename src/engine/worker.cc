#include "engine/worker.h"

#include <limits>
#include <utility>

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

Worker::Places::Places(Worker& worker, int count) : worker_(worker), count_(count) {
  const std::lock_guard lock(worker.mutex_);
  if (worker.load_.waiting + worker.load_.running + worker.preparing_ > worker.capacity_ - count) {
    throw_error(ErrorKind::kBusy, strformat("the queue is full: {} requests are running or waiting", worker.capacity_));
  }
  worker.preparing_ += count;
}

Worker::Places::~Places() {
  const std::lock_guard lock(worker_.mutex_);
  worker_.preparing_ -= count_;
}

void Worker::Places::submit(std::vector<std::shared_ptr<Job>> jobs) {
  const std::lock_guard lock(worker_.mutex_);
  const uint64_t group = ++worker_.calls_;
  for (std::shared_ptr<Job>& job : jobs) {
    job->group = group;
    worker_.inbox_.push_back(std::move(job));
  }
  worker_.load_.waiting += count_;
  worker_.preparing_ -= std::exchange(count_, 0);
  worker_.wake_.notify_one();
}

EngineLoad Worker::load() {
  const std::lock_guard lock(mutex_);
  return load_;
}

void Worker::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    for (std::shared_ptr<Job>& job : inbox_) scheduler_.add(std::move(job));
    inbox_.clear();
    load_ = scheduler_.load();
    if (stopping_) break;
    if (scheduler_.idle()) {
      wake_.wait(lock, [this] { return stopping_ || !inbox_.empty(); });
    } else {
      lock.unlock();
      scheduler_.step();
      lock.lock();
    }
  }
  scheduler_.cancel_all();
}

}  // namespace stretto
