#include "cli/interrupt.h"

#include <unistd.h>

#include <atomic>
#include <chrono>

#include "base/error.h"

namespace stretto::cli {
namespace {

constexpr std::array kSignals = {SIGINT, SIGTERM};

// Wrappers such as `timeout` deliver one signal twice.
constexpr std::chrono::milliseconds kEchoTime{500};

// A signal handler can reach nothing but globals.
std::atomic<int> deferred_signal = 0;
std::atomic<std::chrono::steady_clock::time_point> deferred_at;
std::atomic<int> pipe_to_waiter = -1;

void end_by(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// The pipe's other end is readable from then on.
void tell_waiter() {
  if (const int descriptor = pipe_to_waiter.exchange(-1); descriptor >= 0) close(descriptor);
}

void defer(int signal) {
  const auto now = std::chrono::steady_clock::now();
  if (interrupted() && now - deferred_at.load() > kEchoTime) end_by(signal);
  deferred_at = now;
  deferred_signal = signal;
  tell_waiter();
}

}  // namespace

InterruptScope::InterruptScope() {
  struct sigaction action {};  // Without SA_RESTART, so that a wait for input ends.
  action.sa_handler = defer;
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &previous_[i]);
    // A script's background jobs ignore Ctrl-C, and must go on doing so.
    if (previous_[i].sa_handler != SIG_IGN) sigaction(kSignals[i], &action, nullptr);
  }
}

InterruptScope::~InterruptScope() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous_[i], nullptr);
}

bool interrupted() { return deferred_signal != 0; }

int interruption_descriptor() {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) fail("too many files are open");
  pipe_to_waiter = ends[1];
  if (interrupted()) tell_waiter();
  return ends[0];
}

bool dismiss_ctrl_c() {
  int expected = SIGINT;
  return deferred_signal.compare_exchange_strong(expected, 0);
}

void dismiss_interruption() { deferred_signal = 0; }

void raise_deferred_signal() {
  if (interrupted()) end_by(deferred_signal);
}

}  // namespace stretto::cli
