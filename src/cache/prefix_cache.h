// Keeps the caches of earlier prompts, so that a request with the same beginning skips that part of its prefill.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/token.h"
#include "cache/sequence_cache.h"

namespace stretto {

// The positions of an image in a prompt, and its pixels' digest.
struct ImageKey {
  int begin = 0;
  int end = 0;
  uint64_t digest = 0;

  bool operator==(const ImageKey&) const = default;
};

struct PrefixKey {
  std::span<const Token> tokens;
  std::span<const ImageKey> images;
  uint64_t salt = 0;
};

// The caches of one sequence.
struct Caches {
  SequenceCache target;
  std::optional<SequenceCache> drafter;
  const CacheLayout* drafter_layout = nullptr;  // Tells drafters apart.
};

// A tree with a node for each page of tokens, found by a hash that is chained from page to page. A lookup costs a probe
// for each page of the prompt, however much is stored.
//
// A node is named by its page's tokens and by the one after them: a request needs a row to run, and the last entry of
// an EAGLE or MTP cache depends on the next token.
class PrefixCache {
 public:
  // Replaces the empty `caches` by the longest hit that can serve all of them. Returns how far the tree agrees with the
  // key, in whole pages: where that is beyond the hit, a snapshot there would help later requests. Throws CacheFull if
  // there is no room to copy a recurrent state, and then leaves the caches empty.
  int restore(const PrefixKey& key, Caches& caches);

  // Keeps what the caches hold of the pages up to `limit`. It never fails for lack of memory.
  void store(const PrefixKey& key, const Caches& caches, int limit);

  // Drops what was used longest ago, which is at most a page and its state; false if there was nothing.
  bool evict();

  size_t bytes() const { return bytes_; }  // Of the pool.
  size_t host_bytes() const;
  uint64_t probes() const { return probes_; }  // Of the hash table, since the start.

 private:
  struct Node;

  // Sliding windows' pages and recurrent states serve only hits that end near them, so they age apart from their node.
  struct Use {
    Node* node;
    bool of_snapshot;
  };

  // What one model's cache left at a node. Each buffer may be null.
  struct Holding {
    const CacheLayout* layout = nullptr;
    std::vector<PoolBuffer> pages;  // By group.
    PoolBuffer state;               // As of the end of the page.
  };

  // Everything that the page's KV depends on, so that a collision of hashes is a miss and never a wrong hit.
  struct Name {
    const Node* parent = nullptr;
    uint64_t salt = 0;
    std::array<Token, kPageSlots + 1> tokens{};
    std::vector<ImageKey> images;  // Those among the tokens.

    bool operator==(const Name&) const = default;
  };

  struct Node {
    uint64_t hash = 0;
    Name name;
    std::array<Holding, 2> holdings;  // The target's and the drafter's.
    std::list<Use>::iterator use;
    std::optional<std::list<Use>::iterator> snapshot_use;
  };

  using Path = std::vector<Node*>;

  Path walk(const PrefixKey& key, int pages, bool add);
  static std::vector<bool> resumable(const Path& path, int model, const CacheLayout& layout);
  void keep(const Path& path, int model, const SequenceCache& cache);
  void touch(const Path& path);
  void touch_snapshot(Node& node);
  void release(Node& node, bool snapshot_only);

  std::unordered_map<uint64_t, Node> nodes_;
  std::list<Use> uses_;  // The most recent first. A node stands before its children, so the last node is a leaf.
  size_t bytes_ = 0;
  uint64_t probes_ = 0;
};

// How far two keys agree, as a length at which one could take the other's cache.
int shared_length(const PrefixKey& a, const PrefixKey& b);

// The last page boundary up to `limit` that is not inside an image.
int shareable_length(std::span<const ImageKey> images, int limit);

}  // namespace stretto
