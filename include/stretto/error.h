#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace stretto {

enum class ErrorKind {
  kInvalidArgument,  // The call is wrong: an unknown option, a value out of range, a prompt that is too long.
  kBusy,             // The queue is full; the same call may succeed later.
  kFailure,          // Anything else: a damaged checkpoint, no network, too little memory.
};

// The causes that a caller may want to act on.
enum class ErrorCode {
  kOther,
  kContextLength,  // The prompt leaves no room for a reply.
  kDeviceFailed,   // The device cannot run any more passes.
};

// What Stretto throws. The message is one line that names the cause.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, std::string field = {}, ErrorCode code = ErrorCode::kOther)
      : std::runtime_error(message), kind_(kind), field_(std::move(field)), code_(code) {}

  ErrorKind kind() const { return kind_; }
  const std::string& field() const { return field_; }  // The request's field at fault; empty if there is no such one.
  ErrorCode code() const { return code_; }

 private:
  ErrorKind kind_;
  std::string field_;
  ErrorCode code_;
};

}  // namespace stretto
