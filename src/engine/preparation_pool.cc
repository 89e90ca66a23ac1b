#include "engine/preparation_pool.h"

#include <chrono>

#include "base/error.h"

namespace stretto {
namespace {

// A free place wakes a waiter by signal. This is only how soon one notices that its client has gone.
constexpr std::chrono::milliseconds kAbandonCheck{250};

}  // namespace

PreparationPool::Turn::~Turn() {
  const std::lock_guard lock(pool_.mutex_);
  if (!held_) {
    pool_.waiting_.remove(this);
  } else if (pool_.waiting_.empty()) {
    ++pool_.free_;
  } else {
    Turn& next = *pool_.waiting_.front();
    pool_.waiting_.pop_front();
    next.held_ = true;
    next.granted_.notify_one();
  }
}

void PreparationPool::Turn::before_slow_step() {
  throw_if_abandoned();
  std::unique_lock lock(pool_.mutex_);
  if (held_) return;
  if (pool_.free_ > 0) {
    --pool_.free_;
    held_ = true;
    return;
  }
  pool_.waiting_.push_back(this);
  while (!held_) {
    granted_.wait_for(lock, kAbandonCheck, [this] { return held_; });
    lock.unlock();
    throw_if_abandoned();
    lock.lock();
  }
}

void PreparationPool::Turn::throw_if_abandoned() const {
  if (abandoned_ && abandoned_()) throw_error(ErrorKind::kBusy, "the request was given up while it was being prepared");
}

}  // namespace stretto
