#pragma once

#include <array>
#include <csignal>

namespace stretto::cli {

// While one exists, Ctrl-C and SIGTERM only ask the work to stop. A second one ends the process at once.
class InterruptScope {
 public:
  InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  std::array<struct sigaction, 2> previous_{};
};

bool interrupted();

// A file descriptor that `poll` reports as ready from the first interruption on. A process asks for it once.
int interruption_descriptor();

// Tells whether the interruption was a Ctrl-C, and if so forgets it.
bool dismiss_ctrl_c();

// For a command whose usual end is a signal.
void dismiss_interruption();

// Ends the process by the signal that was put off, if any, so that a calling script stops too.
void raise_deferred_signal();

}  // namespace stretto::cli
