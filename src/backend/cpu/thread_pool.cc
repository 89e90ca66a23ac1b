#include "backend/cpu/thread_pool.h"

#include <hwy/cache_control.h>

#include <chrono>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace stretto::cpu {
namespace {

// Longer than the host's work between two passes, so that workers sleep only when the engine is idle.
constexpr std::chrono::microseconds kAwakeTime{1000};

// Longer than the gaps between the jobs of a pass. A yield in such a gap would lose the core to any other program for a
// whole time slice. After it, a yield costs little on a free core, and on a shared one it lets a thread with work run.
constexpr std::chrono::microseconds kUnyieldingTime{50};

template <class Ready>
bool spin_briefly(const Ready& ready) {
  constexpr int kSpins = 64;
  for (int spin = 0; spin < kSpins; ++spin) {
    if (ready()) return true;
    hwy::Pause();
  }
  return false;
}

// A running worker is soon done, and yielding would lose the core to another program for a whole time slice. One that
// takes longer may have lost its own core, and sleeping offers it this one.
void wait_until_lowered(const std::atomic<bool>& working) {
  constexpr std::chrono::microseconds kSpinTime{200};
  constexpr std::chrono::microseconds kNap{10};
  if (!working) return;
  const auto start = std::chrono::steady_clock::now();
  while (working)
    std::chrono::steady_clock::now() - start < kSpinTime ? hwy::Pause() : std::this_thread::sleep_for(kNap);
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  workers_.reserve(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::serve, this, thread);
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::share(int tasks, const void* closure, Call call) {
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(static_cast<int>(int64_t{tasks} * thread / size()), std::memory_order_relaxed);
    shares_[thread].end = static_cast<int>(int64_t{tasks} * (thread + 1) / size());
  }
  closure_ = closure;
  call_ = call;
  open_job_ = ++jobs_;
  if (sleepers_ > 0) {
    const std::lock_guard lock(mutex_);
    ++wake_calls_;
    wake_.notify_all();
  }

  take_tasks(0);

  // A worker raises `working` before it checks the job, so either it sees the job closed or it is waited for.
  open_job_ = 0;
  for (const Share& other : shares_) wait_until_lowered(other.working);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks(int thread) {
  try {
    for (int step = 0; step < size(); ++step) {
      Share& from = shares_[(thread + step) % size()];
      while (from.next.load(std::memory_order_relaxed) < from.end) {
        const int task = from.next.fetch_add(1, std::memory_order_relaxed);
        if (task < from.end) call_(closure_, task, thread);
      }
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
}

void ThreadPool::serve(int thread) {
  uint64_t last_job = 0;
  uint64_t job = 0;
  const auto has_job = [&] { return (job = open_job_) > last_job; };
  auto awake_since = std::chrono::steady_clock::now();
  while (!stopping_) {
    if (spin_briefly(has_job)) {
      shares_[thread].working = true;
      if (open_job_ == job) take_tasks(thread);
      shares_[thread].working.store(false, std::memory_order_release);
      last_job = job;
      awake_since = std::chrono::steady_clock::now();
    } else if (const auto idle = std::chrono::steady_clock::now() - awake_since; idle <= kAwakeTime) {
      if (idle > kUnyieldingTime) std::this_thread::yield();
    } else {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, [&, seen = wake_calls_] { return stopping_ || wake_calls_ != seen || has_job(); });
      --sleepers_;
      awake_since = std::chrono::steady_clock::now();
    }
  }
}

}  // namespace stretto::cpu
