#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>

#include "base/error.h"

namespace stretto {

namespace fs = std::filesystem;

void check_io(std::error_code error, std::string_view action, const fs::path& path) {
  if (error) fail("cannot {} {}: {}", action, path.string(), error.message());
}

void make_folders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  check_io(error, "create", path);
}

void rename_path(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  check_io(error, "create", to);
}

void write_file(const fs::path& path, std::string_view contents) {
  File file(path, File::Mode::kWrite);
  file.clear();
  file.write_at(0, contents);
  file.sync();
}

void check_free_space(const fs::path& folder, uint64_t bytes) {
  std::error_code unknown;
  const fs::space_info space = fs::space(folder, unknown);
  // Some network file systems report no capacity at all.
  if (unknown || space.capacity == 0 || bytes <= space.available) return;
  fail("not enough disk space in {}: {} needed, {} free", folder.string(), format_bytes(bytes),
       format_bytes(space.available));
}

fs::path temporary_beside(const fs::path& path) {
  return path.parent_path() / strformat(".{}.{:08x}.tmp", path.filename().string(), std::random_device()());
}

std::optional<uint64_t> size_of(const fs::path& path) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  return error ? std::nullopt : std::optional(size);
}

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

// O_NONBLOCK keeps a named pipe from stalling the call; it has no effect on a regular file.
File::File(fs::path path, Mode mode)
    : path_(std::move(path)),
      descriptor_(
          open(path_.c_str(), (mode == Mode::kRead ? O_RDONLY : O_RDWR | O_CREAT) | O_CLOEXEC | O_NONBLOCK, 0666)) {
  check(descriptor_ >= 0, mode == Mode::kRead ? "read" : "write");
}

File::~File() { close(descriptor_); }

uint64_t File::size() const {
  struct stat status {};
  check(fstat(descriptor_, &status) == 0, "read");
  if (!S_ISREG(status.st_mode)) fail("{} is not a regular file", path_.string());
  return status.st_size;
}

void File::write_at(uint64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    check(written >= 0, "write");
    bytes.remove_prefix(written);
    offset += written;
  }
}

void File::clear() { check(ftruncate(descriptor_, 0) == 0, "write"); }

void File::sync() { check(fsync(descriptor_) == 0, "write"); }

File::Lock File::try_lock() {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return Lock::kHeld;
  if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP) return Lock::kUnsupported;
  check(errno == EWOULDBLOCK || errno == EINTR, "lock");
  return Lock::kBusy;
}

void File::check(bool succeeded, std::string_view action) const {
  if (!succeeded) check_io({errno, std::generic_category()}, action, path_);
}

MappedFile::MappedFile(const fs::path& path) {
  const File file(path, File::Mode::kRead);
  size_ = file.size();
  if (size_ == 0) return;
  data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data_ == MAP_FAILED) check_io({errno, std::generic_category()}, "map", path);
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

void MappedFile::release_pages() const {
  if (data_ != nullptr) madvise(data_, size_, MADV_DONTNEED);
}

}  // namespace stretto
