#include "decode/decoder.h"

#include <algorithm>

#include "models/layers/vision_tower.h"

namespace stretto {

Decoder::Decoder(const DecodeContext& context, Sequence& sequence)
    : caches{SequenceCache(context.target.cache_layout(), context.pool)},
      context_(context),
      sequence_(sequence),
      sampler_(sequence),
      initial_size_(sequence.size()) {}

int Decoder::chunk_end(int prefill_rows) const {
  if (!prefilling()) return sequence_.size();
  const int begin = caches.target.length();
  int end = begin + std::min({tokens_to_prefill(), prefill_rows, sequence_.settings().prefill_step_size});
  for (const int pause : pauses) {
    if (begin < pause) end = std::min(end, pause);
  }
  for (const ImageKey& image : sequence_.key().images) {
    if (image.begin < end && end < image.end) end = image.end;
  }
  return end;
}

std::span<Row> Decoder::plan_prefill(Plan& plan, int prefill_rows) {
  const int begin = caches.target.length();
  const int end = chunk_end(prefill_rows);
  planned_rows_ = end - begin;
  if (planned_rows_ == 0) return {};
  const std::span<Row> rows =
      plan.add_causal(target_segment(), begin, sequence_.tokens().subspan(begin, planned_rows_));

  show_images(rows, begin, end);
  return rows;
}

// Planning is repeated while memory is short, so the memory is taken before the slow tower runs.
void Decoder::show_images(std::span<Row> rows, int begin, int end) {
  const std::span<const ImageKey> images = sequence_.key().images;
  const auto first_from = [&](int position) {
    return std::ranges::lower_bound(images, position, {}, &ImageKey::begin) - images.begin();
  };
  const auto first = first_from(begin);
  const std::span<const ImageKey> shown = images.subspan(first, first_from(end) - first);
  cells_.clear();
  if (shown.empty()) return;
  caches.target.reserve(end);
  for (const ImageKey& image : shown) {
    cells_.emplace_back(context_.pool, image.end - image.begin, context_.target.traits().hidden_size);
  }

  const VisionTower& tower = *context_.target.vision();
  for (int i = 0; i < std::ssize(shown); ++i) {
    const ImageKey& image = shown[i];
    tower.encode(context_.pool.backend(), sequence_.image(first + i), cells_[i]);
    for (Row& row : rows.subspan(image.begin - begin, image.end - image.begin)) {
      row.input = cells_[i].row(row.position - image.begin);
      if (!tower.traits().bidirectional) continue;
      row.block_begin = image.begin;
      row.block_end = image.end;
    }
  }
}

void Decoder::commit_prefill() {
  caches.target.commit(planned_rows_);
  cells_.clear();
}

}  // namespace stretto
