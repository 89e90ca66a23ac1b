// Sleeping until another thread has news or a client hangs up, whichever comes first.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <optional>

namespace stretto::server {

using Clock = std::chrono::steady_clock;
using Deadline = std::optional<Clock::time_point>;

// A flag that can be waited for together with sockets, which a condition variable cannot.
class Signal {
 public:
  static constexpr int kDescriptors = 2;

  Signal();  // Throws kBusy if the process has no file descriptors left.
  Signal(const Signal&) = delete;
  Signal& operator=(const Signal&) = delete;
  ~Signal();

  // For any thread. It never blocks, and makes no system call while the flag is raised already.
  void raise();
  bool raised() const { return raised_; }

  // For the one thread that waits, once the descriptor is readable.
  void lower();

  int descriptor() const { return pipe_[0]; }  // Readable while the flag is raised.

 private:
  std::array<int, kDescriptors> pipe_{};
  std::atomic<bool> raised_ = false;
};

// Sleeps until `descriptor` can be read, and then returns true. It returns false at `stop` or at the deadline.
bool wait_readable(int descriptor, const Signal& stop, Deadline deadline);

// The other end of a connection.
class Client {
 public:
  explicit Client(int socket) : socket_(socket) {}

  bool has_left() const;

  // Sleeps until the signal, which it lowers, or the deadline. Returns false as soon as the client has left.
  bool wait(Signal& signal, Deadline deadline) const;

 private:
  int socket_;
};

}  // namespace stretto::server
