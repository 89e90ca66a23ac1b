#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "checkpoint/file.h"
#include "checkpoint/hub/listing.h"

struct evp_md_ctx_st;  // NOLINT(readability-identifier-naming): OpenSSL's digest state.

namespace stretto {

// A download in progress, hashed as it grows. It takes up where an earlier one stopped.
class PartialBlob {
 public:
  PartialBlob(const std::filesystem::path& path, const HubFile& expected);

  uint64_t size() const { return size_; }
  void append(std::string_view bytes);
  void restart();

  // True once the bytes are on disk and are the expected ones; otherwise they are dropped.
  bool finish();

 private:
  void start_digest();
  void digest(std::string_view bytes);

  const HubFile& expected_;
  File file_;
  uint64_t size_ = 0;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> digest_;
};

}  // namespace stretto
