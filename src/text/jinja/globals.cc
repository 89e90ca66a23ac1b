// The functions that Jinja and transformers give every template.
#include <cstdlib>
#include <ctime>
#include <string>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"

namespace stretto::jinja {
namespace {

constexpr int64_t kMaxRangeItems = 100'000;  // As in Jinja's sandbox.
constexpr int64_t kMaxRangeBound = int64_t{1} << 61;
constexpr size_t kMaxTimeBytes = 1024;

Value range(const Call& call) {
  const auto [first, second, third] = call.bind("start", "stop", "step");
  const int64_t start = second.is_set() ? first.value().integer() : 0;
  const int64_t stop = (second.is_set() ? second : first).value().integer();
  const int64_t step = third.integer_or(1);
  if (step == 0) reject("the step of a range cannot be zero");
  for (const int64_t bound : {start, stop, step}) {
    if (bound < -kMaxRangeBound || bound > kMaxRangeBound) reject("{} is too large for a range", bound);
  }
  const int64_t distance = step > 0 ? stop - start : start - stop;
  const int64_t size = distance > 0 ? (distance - 1) / std::abs(step) + 1 : 0;
  if (size > kMaxRangeItems) reject("a range is longer than the limit of {} items", kMaxRangeItems);
  return {List::range(start, step, size), Kind::kRange};
}

template <Kind kKind>
Value make_mapping(const Call& call) {
  if (call.arguments.positional.size() > 1) reject("a mapping is made from at most one positional argument");
  Dict& dict = Dict::make(call.arena, call.arguments.named.size());
  for (const Value& source : call.arguments.positional) {
    for (const Value& item : source.is_dict() ? pairs_of(call.arena, source.dict()) : iterate(call.arena, source)) {
      const List pair = iterate(call.arena, item);
      if (pair.size() != 2) item.refuse("a pair of a key and a value");
      call.arena.spend(1);
      dict.set(pair[0], pair[1]);
    }
  }
  for (const Arguments::Named& named : call.arguments.named) dict.set(Text(named.name), named.value);
  return {dict, kKind};
}

Value raise_exception(const Call& call) {
  const auto [message] = call.bind("message");
  reject("{}", to_text(call.arena, message.value()).view());
}

Value strftime_now(const Call& call) {
  const auto [format] = call.bind("format");
  call.arena.spend(kMaxTimeBytes + format.text().size());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  // The leading blank tells an empty result from one that does not fit.
  const std::string pattern = " " + std::string(format.text().view());
  std::array<char, kMaxTimeBytes> buffer{};
  const size_t size = std::strftime(buffer.data(), buffer.size(), pattern.c_str(), &local);
  if (size == 0) reject("a formatted time is longer than the limit of {} bytes", kMaxTimeBytes);
  Text time;
  time.append(call.arena, {&buffer[1], size - 1}, !format.text().to_marked_text().untrusted.empty());
  return time;
}

constexpr NamedBuiltin kGlobals[] = {
    {"dict", make_mapping<Kind::kDict>},  {"namespace", make_mapping<Kind::kNamespace>},
    {"raise_exception", raise_exception}, {"range", range},
    {"strftime_now", strftime_now},
};

}  // namespace

Builtin find_global(std::string_view name) { return find_builtin(kGlobals, name); }

}  // namespace stretto::jinja
