// What the compiler hands to a matcher.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "grammar/grammar.h"
#include "grammar/matching/masks.h"
#include "grammar/vocabulary.h"

namespace stretto {

struct CompiledRules {
  grammar::Graph graph;
  std::shared_ptr<grammar::MaskCache> masks;
  std::vector<uint64_t> node_numbers;  // In `masks`.
};

struct Grammar {
  std::shared_ptr<const grammar::Vocabulary> vocabulary;
  std::shared_ptr<const CompiledRules> rules;  // Null if there are only limits.
  ReplyLimits limits;
  bool is_free = false;  // These two are as in OutputConstraint.
  bool is_verbatim = false;
};

}  // namespace stretto
