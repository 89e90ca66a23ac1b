#include "models/layers/vision_tower.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/rounding.h"

namespace stretto {

VisionTower::VisionTower(const Dimensions& dimensions, const TargetTraits& text)
    : dimensions_(dimensions),
      traits_{.cell_pixels = dimensions.patch_pixels * dimensions.per_side},
      text_row_cost_(1.0 * text.layers * text.hidden_size * text.hidden_size) {}

VisionTower::Encoding::Encoding(const VisionTower& tower, Backend& backend, const Image& image, HiddenRows out)
    : tower_(tower), image_(image), out_(std::move(out)), pass_(backend) {}

int VisionTower::Encoding::rows_per_layer() const {
  const Dimensions& size = tower_.dimensions_;
  const double patches = out_.count() * size.per_side * size.per_side;
  return static_cast<int>(std::ceil(patches * size.width * size.width / tower_.text_row_cost_));
}

int VisionTower::Encoding::run(int layers) {
  Backend& backend = pass_.backend;
  const int count = std::min(layers, tower_.dimensions_.layers - next_layer_);
  try {
    if (next_layer_ == 0) x_ = tower_.embed_patches(pass_, image_, rotation_);
    if (count > 0) run_layers(count);
    done_ = next_layer_ == tower_.dimensions_.layers;
    if (done_) {
      std::vector<float*> targets(out_.count());
      for (int cell = 0; cell < out_.count(); ++cell) targets[cell] = out_.row(cell);
      const Rows cells = tower_.merge_patches(pass_, x_, out_.count());
      backend.scatter(cells, backend.upload_input<float*>(targets), 0);
    }
    backend.submit();
  } catch (...) {
    backend.abandon();
    throw;
  }
  backend.wait();
  return std::max(count, 1);
}

// Every patch sees every other, and each layer overwrites the KV of the one before.
void VisionTower::Encoding::run_layers(int count) {
  const AttentionShape& shape = tower_.dimensions_.attention;
  if (pages_.empty()) {
    const Rows memory = pass_.scratch.f32(ceil_div(x_.count, kPageSlots),
                                          static_cast<int>(pass_.backend.page_layer_bytes(shape) / sizeof(float)));
    for (int page = 0; page < memory.count; ++page) pages_.push_back(memory.slice(page, 1).data);
  }
  std::vector<KvRow> rows(x_.count);
  for (int patch = 0; patch < x_.count; ++patch) rows[patch] = {patch, 0, x_.count};
  const KvSegment segment{x_.count, pages_};
  const Attention shared{.plan = pass_.backend.plan_attention(shape, {&segment, 1}, rows), .rotation = rotation_};
  for (int i = 0; i < count; ++i) tower_.run_layer(pass_, next_layer_++, shared, x_);
}

}  // namespace stretto
