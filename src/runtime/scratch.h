#pragma once

#include <vector>

#include "backend/backend.h"

namespace stretto {

// The activations of a pass: a stack in device memory that grows to the largest pass and then allocates nothing.
// The same sequence of calls gets the same addresses, which lets a GPU replay the pass as a graph.
class Scratch {
  struct Position {
    size_t chunk = 0;
    size_t offset = 0;
  };

 public:
  explicit Scratch(Backend& backend) : backend_(backend) {}

  Rows f32(int count, int width) { return take(count, width, Element::kF32); }
  Rows operand(int count, int width) { return take(count, width, backend_.properties().operand); }

  template <class T>
  T* array(int count) {
    static_assert(sizeof(T) % sizeof(float) == 0);
    return reinterpret_cast<T*>(f32(1, count * static_cast<int>(sizeof(T) / sizeof(float))).data);
  }

  // Gives back, at its end, the rows taken during its life.
  class Scope {
   public:
    explicit Scope(Scratch& scratch) : scratch_(scratch), start_(scratch.top_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { scratch_.top_ = start_; }

   private:
    Scratch& scratch_;
    Position start_;
  };

 private:
  struct Chunk {
    Buffer memory;
    size_t bytes = 0;
  };

  Rows take(int count, int width, Element element);

  Backend& backend_;
  std::vector<Chunk> chunks_;
  Position top_;
};

}  // namespace stretto
