#pragma once

#include <string>
#include <string_view>

#include "base/format.h"
#include "stretto/error.h"

namespace stretto {

[[noreturn]] void throw_error(ErrorKind kind, const std::string& message);
[[noreturn]] void throw_broken_invariant(const char* condition, const char* file, int line);

// The caller asked for something wrong.
template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw_error(ErrorKind::kInvalidArgument, format_packed(pattern, fmt::make_format_args(arguments...)));
}

// The same, where one field of a request is at fault.
template <class... Args>
[[noreturn]] void reject_field(std::string_view field, fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw Error(ErrorKind::kInvalidArgument, format_packed(pattern, fmt::make_format_args(arguments...)),
              std::string(field));
}

// Calls `read`, and gives this field to any refusal from it that has none.
template <class Function>
auto reading_field(std::string_view field, Function read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalidArgument || !error.field().empty()) throw;
    throw Error(error.kind(), error.what(), std::string(field), error.code());
  }
}

// A reasonable call could not be carried out.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw_error(ErrorKind::kFailure, format_packed(pattern, fmt::make_format_args(arguments...)));
}

}  // namespace stretto

// For invariants, not for input. It throws rather than aborts, so that a bug ends a request and not the process.
#define STRETTO_CHECK(condition) \
  ((condition) ? static_cast<void>(0) : ::stretto::throw_broken_invariant(#condition, __FILE_NAME__, __LINE__))
