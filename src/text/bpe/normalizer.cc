#include "text/bpe/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/text_file.h"
#include "text/bpe/characters.h"
#include "text/bpe/marks.h"
#include "text/utf8.h"

namespace stretto::bpe {
namespace {

// Steps can multiply each other's output. NFKC, the most expansive in real use, gives 11 bytes for one at worst.
constexpr size_t kMaxGrowthFactor = 64;

// Makes a copy of a text with replacements, which arrive from left to right.
class Editor {
 public:
  Editor(const MarkedText& source, size_t max_size) : source_(source), max_size_(max_size) {}

  std::string_view text() const { return source_.text; }

  void replace(ByteRange range, std::string_view content) {
    append_slice(out_, source_, {copied_, range.begin});
    if (!marks_touching(source_.untrusted, range).empty()) {
      append_mark(out_, {out_.text.size(), out_.text.size() + content.size()});
    }
    out_.text += content;
    copied_ = range.end;
    if (out_.text.size() > max_size_) fail("the normalizer makes a text over {} times as long", kMaxGrowthFactor);
  }

  MarkedText finish() {
    append_slice(out_, source_, {copied_, source_.text.size()});
    return std::move(out_);
  }

 private:
  const MarkedText& source_;
  size_t max_size_;
  size_t copied_ = 0;
  MarkedText out_;
};

int combining_class(int32_t code_point) { return utf8proc_get_property(code_point)->combining_class; }

// utf8proc_map would do, but takes quadratic time to order a long run of combining marks.
std::string to_form(Normalizer::UnicodeForm form, std::string_view text) {
  const auto options = static_cast<utf8proc_option_t>((form.compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                                                      (form.compatibility ? UTF8PROC_COMPAT : 0) | UTF8PROC_STABLE);
  std::vector<int32_t> points;
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    std::array<int32_t, 32> parts;  // The longest decomposition, of U+FDFA, has 18.
    const auto count = utf8proc_decompose_char(next.code_point, parts.data(), parts.size(), options, nullptr);
    STRETTO_CHECK(count >= 0 && count <= std::ssize(parts));
    points.insert(points.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(next.size);
  }
  for (auto run = points.begin(); run != points.end();) {
    run = std::ranges::find_if(run, points.end(), combining_class);
    const auto end = std::ranges::find(run, points.end(), 0, combining_class);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, combining_class);
    run = end;
  }
  points.resize(utf8proc_normalize_utf32(points.data(), std::ssize(points), options));
  std::string normal;
  for (const int32_t point : points) append_utf8(normal, point);
  return normal;
}

// ASCII is in every form and joins with nothing before it, so only the runs between ASCII characters need work.
void apply(const Normalizer::UnicodeForm& form, Editor& editor) {
  const std::string_view text = editor.text();
  const auto is_ascii = [&](size_t at) { return (text[at] & 0x80) == 0; };
  for (size_t at = 0; at < text.size(); ++at) {
    if (is_ascii(at)) continue;
    ByteRange range = {at == 0 ? 0 : at - 1, at};
    while (at < text.size() && !is_ascii(at)) range.end = ++at;
    const std::string normal = to_form(form, slice(text, range));
    // Leaving out what is unchanged keeps a mark from spreading to its trusted neighbours.
    std::string_view changed = normal;
    for (; range.begin < range.end && !changed.empty() && text[range.begin] == changed.front(); ++range.begin) {
      changed.remove_prefix(1);
    }
    for (; range.begin < range.end && !changed.empty() && text[range.end - 1] == changed.back(); --range.end) {
      changed.remove_suffix(1);
    }
    editor.replace(range, changed);
  }
}

void apply(const Normalizer::Prepend& prepend, Editor& editor) {
  if (!editor.text().empty()) editor.replace({0, 0}, prepend.text);
}

void apply(const Normalizer::Replace& replace, Editor& editor) {
  replace.pattern.for_each_match(editor.text(), [&](ByteRange match) { editor.replace(match, replace.content); });
}

void apply(const Normalizer::Strip& strip, Editor& editor) {
  const std::string_view text = editor.text();
  const size_t begin = strip.left ? leading_space_size(text) : 0;
  editor.replace({0, begin}, "");
  if (strip.right) editor.replace({text.size() - trailing_space_size(text.substr(begin)), text.size()}, "");
}

}  // namespace

MarkedText Normalizer::normalize(MarkedText text) const {
  const size_t max_size = kMaxGrowthFactor * text.text.size();
  for (const Step& step : steps) {
    Editor editor(text, max_size);
    std::visit([&](const auto& chosen) { apply(chosen, editor); }, step);
    text = editor.finish();
  }
  return text;
}

}  // namespace stretto::bpe
