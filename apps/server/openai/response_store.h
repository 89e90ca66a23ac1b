// What `previous_response_id` and `item_reference` refer to. It lives in memory, and is lost when the server stops.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

namespace stretto::server {

// Texts by id, of which the least recently used go first. Any thread may call any function.
class ResponseStore {
 public:
  explicit ResponseStore(size_t max_bytes) : max_bytes_(max_bytes) {}

  // The id is new. A text that is larger than the whole store is not kept.
  void put(std::string id, std::string text);

  // Null if it was never kept, or has been dropped.
  std::shared_ptr<const std::string> find(std::string_view id);

 private:
  struct Entry {
    std::string id;
    std::shared_ptr<const std::string> text;

    size_t bytes() const;
  };

  size_t max_bytes_;
  std::mutex mutex_;
  std::list<Entry> entries_;  // The most recently used is first.
  std::unordered_map<std::string_view, std::list<Entry>::iterator> by_id_;
  size_t bytes_ = 0;
};

}  // namespace stretto::server
