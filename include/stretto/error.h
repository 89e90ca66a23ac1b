#pragma once

#include <stdexcept>
#include <string>

namespace stretto {

enum class ErrorKind {
  kInvalidArgument,  // The call is wrong: an unknown option, a value out of range, a prompt that is too long.
  kBusy,             // The queue is full; the same call may succeed later.
  kFailure,          // Anything else: a damaged checkpoint, no network, too little memory.
};

// What Stretto throws. The message is one line that names the cause.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace stretto
