#include "text/jinja/arena.h"

#include "base/error.h"

namespace stretto::jinja {

void Arena::refuse_steps() const { reject("rendering takes more than the limit of {} steps", limits_.steps); }

void Arena::refuse_depth() const { reject("calls or values nest deeper than the limit of {} levels", limits_.depth); }

void* Arena::do_allocate(size_t bytes, size_t alignment) {
  if (bytes > limits_.memory_bytes - bytes_) {
    reject("rendering needs more memory than the limit of {}", format_bytes(limits_.memory_bytes));
  }
  bytes_ += bytes;
  return memory_.allocate(bytes, alignment);
}

}  // namespace stretto::jinja
