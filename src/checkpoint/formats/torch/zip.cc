#include "checkpoint/formats/torch/zip.h"

#include <algorithm>

#include "checkpoint/byte_reader.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDirectoryEntry = "PK\1\2";
constexpr std::string_view kEnd = "PK\5\6";
constexpr std::string_view kZip64End = "PK\6\6";
constexpr std::string_view kZip64Locator = "PK\6\7";
constexpr size_t kZip64LocatorBytes = 20;
constexpr size_t kMaxEndBytes = 22 + 0xFFFF;  // With the longest comment.
constexpr uint16_t kZip64Field = 1;
constexpr uint32_t kInZip64Field = 0xFFFFFFFF;

class ZipReader {
 public:
  ZipReader(std::span<const std::byte> file, std::string_view name) : file_(file), name_(name) {}

  ZipEntries read() const {
    ZipEntries entries;
    for (ByteReader directory(find_directory(), name_); !directory.at_end();) entries.insert(read_entry(directory));
    return entries;
  }

 private:
  void expect(ByteReader& reader, std::string_view signature) const {
    if (as_text(reader.take(signature.size())) != signature) fail("{} is a damaged zip archive", name_);
  }

  ByteReader record_at(uint64_t offset, std::string_view signature) const {
    ByteReader reader(file_, name_);
    expect(reader.skip(offset), signature);
    return reader;
  }

  std::span<const std::byte> find_directory() const {
    const size_t tail = file_.size() - std::min(file_.size(), kMaxEndBytes);
    const size_t in_tail = as_text(file_).substr(tail).rfind(kEnd);
    if (in_tail == std::string_view::npos) fail("{} is truncated: its zip directory is missing", name_);
    const size_t end = tail + in_tail;
    if (end >= kZip64LocatorBytes && as_text(file_).substr(end - kZip64LocatorBytes).starts_with(kZip64Locator)) {
      const auto zip64_end = record_at(end - kZip64LocatorBytes, kZip64Locator).skip(4).read<uint64_t>();
      return read_extent<uint64_t>(record_at(zip64_end, kZip64End).skip(36));
    }
    return read_extent<uint32_t>(record_at(end, kEnd).skip(8));
  }

  template <class Field>
  std::span<const std::byte> read_extent(ByteReader record) const {
    const auto size = record.read<Field>();
    return ByteReader(file_, name_).skip(record.read<Field>()).take(size);
  }

  ZipEntries::value_type read_entry(ByteReader& directory) const {
    expect(directory, kDirectoryEntry);
    const auto method = directory.skip(6).read<uint16_t>();
    uint64_t stored_size = directory.skip(8).read<uint32_t>();
    uint64_t size = directory.read<uint32_t>();
    const auto path_bytes = directory.read<uint16_t>();
    const auto extra_bytes = directory.read<uint16_t>();
    const auto comment_bytes = directory.read<uint16_t>();
    uint64_t offset = directory.skip(8).read<uint32_t>();
    const std::string_view path = as_text(directory.take(path_bytes));
    for (ByteReader extras(directory.take(extra_bytes), name_); !extras.at_end();) {
      const auto id = extras.read<uint16_t>();
      ByteReader field(extras.take(extras.read<uint16_t>()), name_);
      for (uint64_t* value : {&size, &stored_size, &offset}) {
        if (id == kZip64Field && *value == kInZip64Field) *value = field.read<uint64_t>();
      }
    }
    directory.skip(comment_bytes);
    if (method != 0) fail("{}: {} is compressed, which torch.save never does", name_, printable(path));

    ByteReader local = record_at(offset, kLocalHeader).skip(22);
    const auto local_path_bytes = local.read<uint16_t>();
    const auto local_extra_bytes = local.read<uint16_t>();
    return {path, local.skip(local_path_bytes + local_extra_bytes).take(size)};
  }

  std::span<const std::byte> file_;
  std::string_view name_;
};

}  // namespace

ZipEntries parse_zip(std::span<const std::byte> file, std::string_view name) { return ZipReader(file, name).read(); }

}  // namespace stretto
