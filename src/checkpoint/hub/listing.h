#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace stretto {

// A file of a repository at one commit. Its hashes are valid hexadecimal, and so safe as file names.
struct HubFile {
  // The name of its blob in the cache, and the digest of its contents.
  const std::string& etag() const { return lfs_sha256.empty() ? git_sha1 : lfs_sha256; }

  uint64_t size = 0;
  std::string git_sha1;
  std::string lfs_sha256;  // Large files only.
  std::string xet_hash;    // Not used, but kept in the cached listing for huggingface_hub.
};

// By path. Paths are as the server gave them.
using Listing = std::map<std::string, HubFile, std::less<>>;

inline bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

inline bool is_commit(std::string_view revision) { return is_hex(revision, 40); }

inline bool has_valid_hashes(const HubFile& file) {
  return is_hex(file.git_sha1, 40) && (file.lfs_sha256.empty() || is_hex(file.lfs_sha256, 64));
}

}  // namespace stretto
