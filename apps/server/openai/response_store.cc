#include "server/openai/response_store.h"

#include <utility>

namespace stretto::server {

size_t ResponseStore::Entry::bytes() const {
  constexpr size_t kBookkeepingBytes = 256;
  return text->capacity() + kBookkeepingBytes;
}

void ResponseStore::put(std::string id, std::string text) {
  text.shrink_to_fit();
  Entry entry{std::move(id), std::make_shared<std::string>(std::move(text))};
  if (entry.bytes() > max_bytes_) return;
  const std::lock_guard lock(mutex_);
  while (bytes_ + entry.bytes() > max_bytes_) {
    bytes_ -= entries_.back().bytes();
    by_id_.erase(entries_.back().id);
    entries_.pop_back();
  }
  entries_.push_front(std::move(entry));
  bytes_ += entries_.front().bytes();
  by_id_.emplace(entries_.front().id, entries_.begin());
}

std::shared_ptr<const std::string> ResponseStore::find(std::string_view id) {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->text;
}

}  // namespace stretto::server
