#include "decode/prompt_images.h"

#include <algorithm>

#include "models/layers/vision_tower.h"

namespace stretto {

struct PromptImages::InProgress {
  InProgress(const VisionTower& tower, Backend& backend, const Image& image, HiddenRows rows)
      : cells(std::move(rows)), encoding(tower, backend, image, cells) {}

  HiddenRows cells;
  VisionTower::Encoding encoding;
};

PromptImages::PromptImages(const Target& target, CachePool& pool, const Sequence& sequence)
    : target_(target), pool_(pool), sequence_(sequence) {
  for (const ImageKey& image : sequence.key().images) {
    const int columns = sequence.image(grids_.size()).width / target.vision()->traits().cell_pixels;
    grids_.push_back({image.begin, image.end, columns});
  }
}

PromptImages::~PromptImages() = default;

size_t PromptImages::next_index(int position) const {
  const std::span<const ImageKey> images = sequence_.key().images;
  return std::ranges::upper_bound(images, position, {}, &ImageKey::end) - images.begin() + encoded_.size();
}

int PromptImages::encode(int position, int rows) {
  const std::span<const ImageKey> images = sequence_.key().images;
  int spent = 0;
  while (spent < rows) {
    const size_t index = next_index(position);
    if (index == images.size() || (!current_ && images[index].begin >= position + rows)) break;
    const ImageKey& image = images[index];
    if (!current_) {
      current_ = std::make_unique<InProgress>(*target_.vision(), pool_.backend(), sequence_.image(index),
                                              HiddenRows(pool_, image.end - image.begin, target_.traits().hidden_size));
    }
    const int layer_rows = current_->encoding.rows_per_layer();
    spent += layer_rows * current_->encoding.run(std::max(1, (rows - spent) / layer_rows));
    if (current_->encoding.done()) {
      encoded_.push_back({image, std::move(current_->cells)});
      current_ = nullptr;
    }
  }
  return spent;
}

int PromptImages::chunk_end(int position, int end) const {
  const std::span<const ImageKey> images = sequence_.key().images;
  if (const size_t index = next_index(position); index < images.size()) end = std::min(end, images[index].begin);
  for (const Encoded& image : encoded_) {
    if (target_.vision()->traits().bidirectional && image.key.begin < end && end < image.key.end) end = image.key.end;
  }
  return end;
}

void PromptImages::attach(std::span<Row> rows) const {
  const int begin = rows.front().position;
  for (const auto& [image, cells] : encoded_) {
    if (image.begin > rows.back().position) break;
    const int first = std::max(image.begin, begin);
    for (Row& row : rows.subspan(first - begin, std::min(image.end, rows.back().position + 1) - first)) {
      row.input = cells.row(row.position - image.begin);
      if (!target_.vision()->traits().bidirectional) continue;
      row.block_begin = image.begin;
      row.block_end = image.end;
    }
  }
}

void PromptImages::release(int position) {
  while (!encoded_.empty() && encoded_.front().key.end <= position) encoded_.pop_front();
}

}  // namespace stretto
