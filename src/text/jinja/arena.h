// The memory and the allowance of one rendering.
#pragma once

#include <cstddef>
#include <memory_resource>
#include <new>
#include <utility>

namespace stretto::jinja {

struct Limits {
  size_t steps = 100'000'000;       // A step is a node evaluated, an item visited or a few bytes scanned.
  size_t memory_bytes = 512 << 20;  // Everything made during the rendering, whether or not it is still in use.
  size_t text_bytes = 32 << 20;     // Of any one string, and so of the output.
  size_t list_items = 2'000'000;
  int depth = 1000;  // Of expressions, blocks, macro calls and values together. It takes under 1 MB of stack.
};

// Every value lives until the rendering ends and none is destroyed. So values are plain data, cycles cannot leak, and
// the sum of what was handed out bounds the memory in use.
class Arena final : public std::pmr::memory_resource {
 public:
  // Held by each level of a recursion, and costs a step.
  class Level {
   public:
    explicit Level(Arena& arena) : arena_(arena) {
      arena.spend(1);
      if (arena.depth_ == arena.limits_.depth) arena.refuse_depth();
      ++arena.depth_;
    }
    Level(const Level&) = delete;
    ~Level() { --arena_.depth_; }

   private:
    Arena& arena_;
  };

  explicit Arena(const Limits& limits = {}) : limits_(limits) {}

  const Limits& limits() const { return limits_; }

  void spend(size_t steps) {
    steps_ += steps;
    if (steps_ > limits_.steps) refuse_steps();
  }
  void spend_bytes(size_t bytes) { spend(1 + bytes / kBytesPerStep); }

  // T's destructor never runs, so whatever T owns must come from this arena too.
  template <class T, class... Args>
  T* make(Args&&... arguments) {
    return new (allocate(sizeof(T), alignof(T))) T{std::forward<Args>(arguments)...};
  }

 private:
  static constexpr size_t kBytesPerStep = 16;

  [[noreturn]] void refuse_steps() const;
  [[noreturn]] void refuse_depth() const;
  void* do_allocate(size_t bytes, size_t alignment) override;
  void do_deallocate(void* /*block*/, size_t /*bytes*/, size_t /*alignment*/) override {}
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  Limits limits_;
  size_t steps_ = 0;
  size_t bytes_ = 0;
  int depth_ = 0;
  std::pmr::monotonic_buffer_resource memory_{std::pmr::new_delete_resource()};
};

// The unused end of a buffer that strings or lists are views of. A view that ends at `next` may grow into it without
// disturbing any other, which makes `a = a + b` in a loop linear.
template <class T>
struct Room {
  T* next = nullptr;
  size_t left = 0;

  bool fits(const T* view_end, size_t count) const { return view_end == next && count <= left; }

  T* take(size_t count) {
    left -= count;
    return std::exchange(next, next + count);
  }
};

}  // namespace stretto::jinja
