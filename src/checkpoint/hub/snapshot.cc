#include "checkpoint/hub/snapshot.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "checkpoint/formats/tensor_files.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/client.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

// How long a complete copy of the default branch is used without asking the Hub whether the branch has moved.
constexpr std::chrono::hours kRefLifetime{24};

constexpr auto kSmallFiles = std::to_array<std::string_view>(
    {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
     "chat_template.jinja", "chat_template.json", "processor_config.json", "preprocessor_config.json",
     "model.safetensors.index.json", "pytorch_model.bin.index.json", "linear_spec_lora/adapter_config.json"});
constexpr std::string_view kDraftLora = "linear_spec_lora/adapter_model.safetensors";

bool is_small_file(std::string_view path) {
  return std::ranges::find(kSmallFiles, path) != kSmallFiles.end() ||
         (path.starts_with("additional_chat_templates/") && path.ends_with(".jinja") && stays_inside(path));
}

struct Version {
  std::string commit;
  Listing listing;
};

class SnapshotFetcher {
 public:
  SnapshotFetcher(const HubSettings& settings, const std::string& repository, const FetchOptions& options)
      : settings_(settings),
        repository_(repository),
        options_(options),
        revision_(options.revision.empty() ? "main" : options.revision),
        cache_(settings.cache, repository) {
    if (!stays_inside(revision_)) reject("{} is not a valid revision", printable(revision_));
  }

  Checkpoint fetch() {
    const std::optional<std::string> cached = cache_.find_commit(revision_);
    const bool usable = cached && is_usable(*cached);
    if (usable && (settings_.offline || !cache_.is_writable())) return as_cached(*cached);
    if (settings_.offline) {
      fail("{} is not a folder here, the cache {} has no complete copy of it, and HF_HUB_OFFLINE is set", repository_,
           settings_.cache.string());
    }
    Version version;
    try {
      version = find_version(cached, usable);
    } catch (const Error&) {
      if (usable) return as_cached(*cached);
      throw;
    }
    uint64_t weight_bytes = 0;
    try {
      weight_bytes = fetch_files(version);
    } catch (const HubUnreachable&) {
      if (usable) return as_cached(*cached);  // Another program left out a file that is seldom needed.
      throw;
    }
    // The ref moves last, and never from a snapshot that has weights to one that has none.
    if (resolved_ && (options_.weights || !usable || version.commit == cached)) {
      cache_.save_ref(revision_, version.commit);
    }
    return {cache_.snapshot(version.commit), repository_, weight_bytes};
  }

 private:
  HubClient& client() {
    if (!client_) client_.emplace(settings_, repository_, [this] { options_.on_progress(repository_, 0, 1); });
    return *client_;
  }

  // Other programs fetch other small files than we do, so this asks only for what no model runs without.
  bool is_usable(const std::string& commit) const {
    const std::filesystem::path folder = cache_.snapshot(commit);
    if (!is_file(folder / "config.json")) return false;
    if (!options_.weights) return true;
    const FileNames weights = choose_weight_files(list_files(folder), folder);
    return !weights.empty() && std::ranges::all_of(weights, [&](const auto& name) { return is_file(folder / name); });
  }

  Checkpoint as_cached(const std::string& commit) const {
    const std::filesystem::path folder = cache_.snapshot(commit);
    const std::optional<Listing> listing = cache_.find_listing(commit);
    return {folder, repository_,
            listing ? total_bytes(*listing, weight_files(commit, *listing)) : weight_bytes_in(folder)};
  }

  Version find_version(const std::optional<std::string>& cached, bool usable) {
    const auto patience = usable ? HubClient::Patience::kBrief : HubClient::Patience::kFull;
    const bool fresh = usable && options_.revision.empty() && cache_.ref_is_newer_than(revision_, kRefLifetime);
    resolved_ = !cached || !(fresh || is_commit(revision_));
    const std::string commit = cached && !resolved_ ? *cached : client().resolve(revision_, patience);
    if (std::optional<Listing> listing = cache_.find_listing(commit)) return {commit, *std::move(listing)};
    Version version{commit, client().list(commit, patience)};
    cache_.save_listing(commit, version.listing);
    return version;
  }

  static FileNames paths_in(const Listing& listing) {
    FileNames paths;
    for (const auto& [path, _] : listing) {
      if (stays_inside(path)) paths.insert(path);
    }
    return paths;
  }

  // The index of the shards must be in the snapshot, if the repository has one.
  FileNames weight_files(const std::string& commit, const Listing& listing) const {
    FileNames paths = paths_in(listing);
    const std::filesystem::path folder = cache_.snapshot(commit);
    std::erase_if(paths, [&](const auto& path) { return path.ends_with(".index.json") && !is_file(folder / path); });
    return choose_weight_files(paths, folder);
  }

  uint64_t total_bytes(const Listing& listing, const FileNames& paths) const {
    uint64_t total = 0;
    for (const std::string& path : paths) {
      if (!listing.contains(path)) fail("the weight file {} is missing from {}", printable(path), repository_);
      total += listing.at(path).size;
    }
    return total;
  }

  // Returns the size of the weights. They come last, so that a snapshot that has them has everything.
  uint64_t fetch_files(const Version& version) {
    const FileNames paths = paths_in(version.listing);
    refuse_gguf(paths, repository_);
    if (!paths.contains("config.json"))
      fail("{} has no config.json, so it is not a model that we can run", repository_);
    for (const std::string& path : paths) {
      if (is_small_file(path) || (options_.weights && path == kDraftLora)) fetch_file(version, path);
    }
    const FileNames weights = weight_files(version.commit, version.listing);
    const uint64_t weight_bytes = total_bytes(version.listing, weights);
    if (options_.weights) {
      for (const std::string& path : weights) fetch_file(version, path);
    }
    return weight_bytes;
  }

  void fetch_file(const Version& version, const std::string& path) {
    const HubFile& file = version.listing.at(path);
    if (cache_.holds(version.commit, path, file)) return;
    // A file is reported as complete once, when it is in place.
    const auto report = [&](uint64_t done) {
      if (done < file.size) options_.on_progress(printable(path), done, file.size);
    };
    const auto download = [&](PartialBlob& blob) {
      client().download(version.commit, path, file, blob, [&] { report(blob.size()); });
    };
    cache_.add(version.commit, path, file, download, report);
    options_.on_progress(printable(path), file.size, file.size);
  }

  const HubSettings& settings_;
  const std::string& repository_;
  const FetchOptions& options_;
  std::string revision_;
  HubCache cache_;
  std::optional<HubClient> client_;
  bool resolved_ = false;  // Whether the Hub was asked for the revision's commit.
};

}  // namespace

Checkpoint fetch_snapshot(const HubSettings& settings, const std::string& repository, FetchOptions options) {
  if (!options.on_progress) options.on_progress = [](std::string_view, uint64_t, uint64_t) {};
  return SnapshotFetcher(settings, repository, options).fetch();
}

}  // namespace stretto
