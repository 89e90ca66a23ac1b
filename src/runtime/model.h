// What the runner knows of a model. A model knows neither the method that runs it nor the back end it is on.
#pragma once

#include "cache/sequence_cache.h"

namespace stretto {

class Pass;

class Model {
 public:
  virtual ~Model() = default;

  // Queues the ops of one pass.
  virtual void forward(Pass& pass) = 0;

  const CacheLayout& cache_layout() const { return cache_layout_; }

 protected:
  CacheLayout cache_layout_;
};

}  // namespace stretto
