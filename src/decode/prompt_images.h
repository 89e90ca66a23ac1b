// The images of a prompt during its prefill. The scheduler gives their encoding a share of each step, as it does the
// prompt's rows, so a large image holds up no other request for longer than a chunk would.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "decode/sequence.h"
#include "models/target.h"
#include "runtime/image_grid.h"
#include "runtime/plan.h"

namespace stretto {

class PromptImages {
 public:
  PromptImages(const Target& target, CachePool& pool, const Sequence& sequence);
  ~PromptImages();

  // Works on the images that begin in [position, position + rows), for about the cost of that many rows of prefill,
  // and returns the cost in rows. Throws CacheFull, and may then be called again.
  int encode(int position, int rows);

  // Whether an image is half done. It then holds the tower's activations, which lie outside the pool.
  bool mid_image() const { return current_ != nullptr; }

  // Where a chunk from `position` that would end at `end` must end: before an image that is not encoded yet, and not
  // inside one whose cells see each other.
  int chunk_end(int position, int end) const;

  // Makes the cells of the images among these rows their inputs.
  void attach(std::span<Row> rows) const;

  // Of all the prompt's images, for Segment::images.
  std::span<const ImageGrid> grids() const { return grids_; }

  // Frees the cells of the images that end at or before `position`.
  void release(int position);

 private:
  struct Encoded {
    ImageKey key;
    HiddenRows cells;
  };
  struct InProgress;

  size_t next_index(int position) const;  // Of the first image that ends after `position` and is not encoded.

  const Target& target_;
  CachePool& pool_;
  const Sequence& sequence_;
  std::vector<ImageGrid> grids_;
  std::deque<Encoded> encoded_;  // Ascending.
  std::unique_ptr<InProgress> current_;
};

}  // namespace stretto
