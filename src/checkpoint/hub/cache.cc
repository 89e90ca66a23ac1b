#include "checkpoint/hub/cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <thread>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text_file.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

namespace fs = std::filesystem;

constexpr int kListingVersion = 1;
constexpr std::chrono::milliseconds kLockPollInterval{50};

void try_to_replace(const fs::path& path, std::string_view contents) {
  const fs::path temporary = temporary_beside(path);
  try {
    make_folders(path.parent_path());
    write_file(temporary, contents);
    rename_path(temporary, path);
  } catch (const Error&) {
    std::error_code ignored;
    fs::remove(temporary, ignored);
  }
}

void link_blob(const fs::path& blob, const fs::path& pointer) {
  make_folders(pointer.parent_path());
  const fs::path link = temporary_beside(pointer);
  std::error_code no_links;
  fs::create_symlink(blob.lexically_relative(pointer.parent_path()), link, no_links);
  // On a file system without links, the snapshot holds the file itself.
  rename_path(no_links ? blob : link, pointer);
}

}  // namespace

HubCache::HubCache(const fs::path& root, std::string repository) {
  if (const size_t slash = repository.find('/'); slash != std::string::npos) repository.replace(slash, 1, "--");
  folder_ = root / ("models--" + repository);
  locks_ = root / ".locks" / folder_.filename();
}

std::optional<std::string> HubCache::find_commit(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  const fs::path ref = folder_ / "refs" / revision;
  if (!is_file(ref)) return std::nullopt;
  std::string commit(trim(read_text_file(ref)));
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

std::optional<Listing> HubCache::find_listing(const std::string& commit) const {
  try {
    const Json saved = parse_json(read_text_file(listing_file(commit)), "a cached listing");
    if (saved.at("format_version") != kListingVersion) return std::nullopt;
    Listing listing;
    for (const auto& [path, entry] : saved.at("files").get_ref<const Json::object_t&>()) {
      const HubFile& file = listing[path] = {entry.at("size").get<uint64_t>(), entry.at("blob_id").get<std::string>(),
                                             entry.value("lfs_sha256", "")};
      if (!has_valid_hashes(file)) return std::nullopt;
    }
    return listing;
  } catch (const std::exception&) {
    return std::nullopt;  // Missing or damaged: the Hub has it.
  }
}

bool HubCache::ref_is_newer_than(const std::string& revision, std::chrono::seconds age) const {
  std::error_code missing;
  const auto written = fs::last_write_time(folder_ / "refs" / revision, missing);
  return !missing && written > fs::file_time_type::clock::now() - age;
}

bool HubCache::is_writable() const { return access(folder_.c_str(), W_OK) == 0; }

bool HubCache::holds(const std::string& commit, const std::string& path, const HubFile& file) const {
  return size_of(snapshot(commit) / path) == file.size;
}

void HubCache::save_ref(const std::string& revision, const std::string& commit) const {
  if (revision != commit) try_to_replace(folder_ / "refs" / revision, commit);
}

void HubCache::save_listing(const std::string& commit, const Listing& listing) const {
  Json::object_t files;
  files.reserve(listing.size());
  for (const auto& [path, file] : listing) {
    Json entry = {{"size", file.size}, {"blob_id", file.git_sha1}};
    if (!file.lfs_sha256.empty()) {
      entry["lfs_sha256"] = file.lfs_sha256;
      entry["lfs_size"] = file.size;
    }
    if (!file.xet_hash.empty()) entry["xet_hash"] = file.xet_hash;
    files.emplace_back(path, std::move(entry));
  }
  try_to_replace(listing_file(commit), dump_json({{"format_version", kListingVersion}, {"files", std::move(files)}}));
}

void HubCache::add(const std::string& commit, const std::string& path, const HubFile& file,
                   const std::function<void(PartialBlob&)>& download,
                   const std::function<void(uint64_t done)>& on_wait) const {
  const fs::path blob = folder_ / "blobs" / file.etag();
  fs::path incomplete = fs::path(blob) += ".incomplete";
  make_folders(locks_);
  make_folders(blob.parent_path());
  File lock(locks_ / (file.etag() + ".lock"), File::Mode::kWrite);
  fchmod(lock.descriptor(), 0664);  // For a cache that a group shares. Only the owner can, and need, do it.
  File::Lock state = lock.try_lock();
  for (; state == File::Lock::kBusy; state = lock.try_lock()) {
    on_wait(size_of(incomplete).value_or(0));
    std::this_thread::sleep_for(kLockPollInterval);
  }
  if (state == File::Lock::kUnsupported) incomplete = temporary_beside(blob);  // Others may be at work too.
  if (holds(commit, path, file)) return;
  if (size_of(blob) != file.size) {
    PartialBlob partial(incomplete, file);
    check_free_space(blob.parent_path(), file.size - partial.size());
    download(partial);
    rename_path(incomplete, blob);
  }
  link_blob(blob, snapshot(commit) / path);
}

}  // namespace stretto
