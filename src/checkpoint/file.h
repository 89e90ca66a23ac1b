// Files, with errors that name the path and the system's reason.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>
#include <system_error>

namespace stretto {

inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Throws "cannot <action> <path>: <reason>" if there is an error.
void check_io(std::error_code error, std::string_view action, const std::filesystem::path& path);

void make_folders(const std::filesystem::path& path);
void rename_path(const std::filesystem::path& from, const std::filesystem::path& to);
void write_file(const std::filesystem::path& path, std::string_view contents);  // Returns once it is on disk.
void check_free_space(const std::filesystem::path& folder, uint64_t bytes);

// An unused name in the same folder, for what is to be renamed to `path` once it is complete.
std::filesystem::path temporary_beside(const std::filesystem::path& path);

// These follow links, and give false or nothing on any error.
std::optional<uint64_t> size_of(const std::filesystem::path& path);
bool is_file(const std::filesystem::path& path);
bool is_folder(const std::filesystem::path& path);

// An open regular file.
class File {
 public:
  enum class Mode : uint8_t { kRead, kWrite };  // Writing creates a missing file and keeps an existing one's bytes.

  File(std::filesystem::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  uint64_t size() const;
  void write_at(uint64_t offset, std::string_view bytes);
  void clear();
  void sync();

  // An exclusive lock, held until the file is closed.
  enum class Lock : uint8_t { kHeld, kBusy, kUnsupported };
  Lock try_lock();

 private:
  void check(bool succeeded, std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_;
};

class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return {static_cast<const std::byte*>(data_), size_}; }

  // The bytes stay readable; their pages come back from the file when touched.
  void release_pages() const;

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace stretto
