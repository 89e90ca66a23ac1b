// One repository in the cache that huggingface_hub keeps:
//   models--<owner>--<name>/blobs/<etag>               a file's contents
//                           snapshots/<commit>/<path>  a link to its blob
//                           refs/<branch or tag>       a commit
//                           trees/<commit>.json        the listing
//   .locks/models--<owner>--<name>/<etag>.lock         held while that blob is written
// Everything appears by renaming, so a reader never sees part of a file.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "checkpoint/hub/listing.h"
#include "checkpoint/hub/partial_blob.h"

namespace stretto {

// Revisions and paths must stay inside a folder (see names.h).
class HubCache {
 public:
  HubCache(const std::filesystem::path& root, std::string repository);

  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

  std::optional<std::string> find_commit(const std::string& revision) const;
  std::optional<Listing> find_listing(const std::string& commit) const;
  bool ref_is_newer_than(const std::string& revision, std::chrono::seconds age) const;
  bool is_writable() const;
  bool holds(const std::string& commit, const std::string& path, const HubFile& file) const;

  // These two only save later requests, so they ignore a failure to write.
  void save_ref(const std::string& revision, const std::string& commit) const;
  void save_listing(const std::string& commit, const Listing& listing) const;

  // Links the file into the snapshot. If its blob is missing, `download` must complete it or throw. Waits for any other
  // process that is getting the same blob, and reports that one's progress.
  void add(const std::string& commit, const std::string& path, const HubFile& file,
           const std::function<void(PartialBlob&)>& download, const std::function<void(uint64_t done)>& on_wait) const;

 private:
  std::filesystem::path listing_file(const std::string& commit) const { return folder_ / "trees" / (commit + ".json"); }

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace stretto
