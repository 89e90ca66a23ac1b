#include "server/http/waiting.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdint>
#include <span>
#include <system_error>

#include "base/error.h"

namespace stretto::server {
namespace {

// Only Linux tells a peer's close apart from unread bytes. Elsewhere `poll` reports it as POLLHUP.
#ifdef POLLRDHUP
constexpr int16_t kHangUp = POLLRDHUP;
#else
constexpr int16_t kHangUp = POLLHUP;
#endif

int milliseconds_until(Deadline deadline) {
  if (!deadline) return -1;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(*deadline - Clock::now());
  return static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT_MAX));
}

void poll_until(std::span<pollfd> watched, Deadline deadline) {
  while (poll(watched.data(), watched.size(), milliseconds_until(deadline)) < 0) {
    if (errno != EINTR) fail("cannot wait for a connection: {}", std::generic_category().message(errno));
  }
}

}  // namespace

Signal::Signal() {
  if (pipe(pipe_.data()) != 0) throw_error(ErrorKind::kBusy, "too many files are open");
}

Signal::~Signal() {
  for (const int end : pipe_) close(end);
}

// The pipe holds one byte at most, so neither call can block or fail.
void Signal::raise() {
  if (raised_.exchange(true)) return;
  [[maybe_unused]] const ssize_t written = write(pipe_[1], "!", 1);
}

void Signal::lower() {
  char byte = 0;
  [[maybe_unused]] const ssize_t taken = read(pipe_[0], &byte, 1);
  raised_ = false;
}

bool wait_readable(int descriptor, const Signal& stop, Deadline deadline) {
  std::array<pollfd, 2> watched = {{{descriptor, POLLIN, 0}, {stop.descriptor(), POLLIN, 0}}};
  poll_until(watched, deadline);
  return watched[0].revents != 0 && watched[1].revents == 0;
}

bool Client::has_left() const {
  pollfd watched{socket_, kHangUp, 0};
  poll_until({&watched, 1}, Clock::now());
  return watched.revents != 0;
}

bool Client::wait(Signal& signal, Deadline deadline) const {
  std::array<pollfd, 2> watched = {{{socket_, kHangUp, 0}, {signal.descriptor(), POLLIN, 0}}};
  poll_until(watched, deadline);
  if (watched[1].revents != 0) signal.lower();
  return watched[0].revents == 0;
}

}  // namespace stretto::server
