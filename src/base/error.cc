#include "base/error.h"

namespace stretto {

void throw_error(ErrorKind kind, const std::string& message) { throw Error(kind, message); }

void throw_broken_invariant(const char* condition, const char* file, int line) {
  fail("internal error at {}:{}: expected {}", file, line, condition);
}

}  // namespace stretto
