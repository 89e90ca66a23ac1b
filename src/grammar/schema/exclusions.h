// `not`, `oneOf` and `if` name schemas that a value must fail. A grammar cannot say that, so the value is narrowed
// until it is certain to fail them.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "grammar/schema/demands.h"
#include "grammar/schema/strings.h"

namespace stretto::grammar {

// The keys that an object may be written with, apart from those of a map: the listed ones, then those only required.
std::vector<std::string_view> listed_keys(const Demands& object);

// `demands` must be of one type, and have no branchings. Returns them narrowed, or nothing if no value is left. What a
// string must avoid is added to `text`.
std::optional<Demands> apply_exclusions(SchemaReader& reader, Demands demands, StringDemands& text);

}  // namespace stretto::grammar
