#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "text/marked_text.h"

namespace stretto::bpe {

inline std::string_view slice(std::string_view text, ByteRange range) {
  return text.substr(range.begin, range.end - range.begin);
}

// Those of the ascending, disjoint `marks` that share a byte with `range`.
inline std::span<const ByteRange> marks_touching(std::span<const ByteRange> marks, ByteRange range) {
  if (range.begin == range.end) return {};
  const auto first = std::ranges::upper_bound(marks, range.begin, {}, &ByteRange::end);
  return {first, std::ranges::lower_bound(first, marks.end(), range.end, {}, &ByteRange::begin)};
}

// Marks `range`, which begins no earlier than the last mark ends.
inline void append_mark(MarkedText& out, ByteRange range) {
  if (!out.untrusted.empty() && out.untrusted.back().end == range.begin) {
    out.untrusted.back().end = range.end;
  } else if (range.begin < range.end) {
    out.untrusted.push_back(range);
  }
}

// Copies part of `source` with its marks.
inline void append_slice(MarkedText& out, const MarkedText& source, ByteRange range) {
  const auto moved = [&](size_t at) { return out.text.size() + std::clamp(at, range.begin, range.end) - range.begin; };
  for (const ByteRange mark : marks_touching(source.untrusted, range)) {
    append_mark(out, {moved(mark.begin), moved(mark.end)});
  }
  out.text += slice(source.text, range);
}

}  // namespace stretto::bpe
