#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "stretto/engine.h"

namespace stretto {

// A numeric statistic of a result; 0 if its method has none by that name.
inline double statistic(const Result& result, const std::string& name) {
  const auto found = result.stats.find(name);
  if (found == result.stats.end()) return 0;
  const auto* count = std::get_if<int64_t>(&found->second);
  return count != nullptr ? static_cast<double>(*count) : std::get<double>(found->second);
}

}  // namespace stretto
