// Bounds how many requests do the slow steps of their preparation at once, and so the memory and cores that they take.
// The work stays on the callers' threads.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>

namespace stretto {

class PreparationPool {
 public:
  explicit PreparationPool(int places) : free_(places) {}

  // One caller's place, which it takes at its first slow step and keeps to its end.
  class Turn {
   public:
    // `abandoned` may be empty.
    Turn(PreparationPool& pool, std::function<bool()> abandoned) : pool_(pool), abandoned_(std::move(abandoned)) {}
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    // Waits for a place, in order of arrival. Throws kBusy if the caller has gone.
    void before_slow_step();

   private:
    void throw_if_abandoned() const;

    PreparationPool& pool_;
    std::function<bool()> abandoned_;
    bool held_ = false;  // Guarded by the pool's mutex.
    std::condition_variable granted_;
  };

 private:
  std::mutex mutex_;
  int free_;
  std::list<Turn*> waiting_;
};

}  // namespace stretto
