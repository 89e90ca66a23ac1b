#include "checkpoint/hub/snapshot.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "checkpoint/byte_reader.h"
#include "checkpoint/formats/tensor_files.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/client.h"
#include "checkpoint/local_files.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

namespace fs = std::filesystem;

// How long a complete copy of the default branch is used without asking the Hub whether the branch has moved.
constexpr std::chrono::hours kRefLifetime{24};

constexpr auto kSmallFiles = std::to_array<std::string_view>(
    {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
     "chat_template.jinja", "chat_template.json", "processor_config.json", "preprocessor_config.json",
     "model.safetensors.index.json", "pytorch_model.bin.index.json", "hf_quant_config.json", "quantize_config.json",
     "adapter_config.json", "mask_embedding.pt"});

bool is_small_file(std::string_view path) {
  return std::ranges::find(kSmallFiles, path) != kSmallFiles.end() ||
         (path.starts_with("additional_chat_templates/") && path.ends_with(".jinja") && stays_inside(path));
}

// The paths below `folder`, relative to it. An empty folder is the root.
FileNames paths_below(const FileNames& paths, const std::string& folder) {
  const std::string prefix = folder.empty() ? "" : folder + '/';
  FileNames below;
  for (const std::string& path : paths) {
    if (path.starts_with(prefix)) below.insert(path.substr(prefix.size()));
  }
  return below;
}

FileNames paths_on_disk(const fs::path& folder) {
  FileNames paths;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (is_file(entry->path())) paths.insert(entry->path().lexically_relative(folder));
  }
  return paths;
}

bool holds_gguf_header(std::string_view start, uint64_t file_bytes, const std::string& name) {
  try {
    gguf::parse_header(std::as_bytes(std::span(start)), file_bytes, name);
    return true;
  } catch (const EndOfBytes&) {
    return start.size() >= gguf::kMaxHeaderBytes;  // More would not help.
  }
}

struct Version {
  std::string commit;
  Listing listing;
};

// Paths here are relative to the location's folder, except in a Listing.
class SnapshotFetcher {
 public:
  SnapshotFetcher(const HubSettings& settings, const HubLocation& location, const FetchOptions& options)
      : settings_(settings),
        location_(location),
        repository_(location.repository),
        where_(location.folder.empty() ? repository_ : repository_ + '/' + location.folder),
        name_(location.gguf.empty() ? where_ : where_ + ':' + location.gguf),
        options_(options),
        revision_(options.revision.empty() ? "main" : options.revision),
        cache_(settings.cache, repository_) {
    if (!stays_inside(revision_)) reject("{} is not a valid revision", printable(revision_));
  }

  Checkpoint fetch() {
    const std::optional<std::string> cached = cache_.find_commit(revision_);
    const bool usable = cached && is_usable(*cached);
    if (usable && (settings_.offline || !cache_.is_writable())) return as_cached(*cached);
    if (settings_.offline) {
      fail("{} is not a folder here, the cache {} has no complete copy of it, and HF_HUB_OFFLINE is set", name_,
           settings_.cache.string());
    }
    Version version;
    try {
      version = find_version(cached, usable);
    } catch (const Error&) {
      if (usable) return as_cached(*cached);
      throw;
    }
    Checkpoint checkpoint;
    try {
      const FileNames paths = paths_in(version.listing);
      checkpoint = is_gguf(paths) ? fetch_gguf(version, paths) : fetch_files(version, paths);
    } catch (const HubUnreachable&) {
      if (usable) return as_cached(*cached);  // Another program left out a file that is seldom needed.
      throw;
    }
    // The ref moves last, and never from a snapshot that has weights to one that has none.
    if (resolved_ && (options_.weights || version.commit == cached || !(cached && has_weights(*cached)))) {
      cache_.save_ref(revision_, version.commit);
    }
    return checkpoint;
  }

 private:
  HubClient& client() {
    if (!client_) client_.emplace(settings_, repository_, [this] { options_.on_progress(repository_, 0, 1); });
    return *client_;
  }

  std::string in_repository(const std::string& path) const { return fs::path(location_.folder) / path; }

  fs::path folder_of(const std::string& commit) const {
    return location_.folder.empty() ? cache_.snapshot(commit) : cache_.snapshot(commit) / location_.folder;
  }

  bool is_gguf(const FileNames& paths) const { return !location_.gguf.empty() || gguf::is_only_format(paths); }

  // What the repository has, as far as the cache knows. Other programs may keep no listing.
  FileNames known_paths(const std::string& commit) const {
    const std::optional<Listing> listing = cache_.find_listing(commit);
    return listing ? paths_in(*listing) : paths_on_disk(folder_of(commit));
  }

  FileNames weight_files(FileNames paths, const fs::path& folder) const {
    if (options_.adapter) return choose_adapter_files(paths);
    // The index of the shards is read, so it must be in the snapshot.
    std::erase_if(paths, [&](const auto& path) { return path.ends_with(".index.json") && !is_file(folder / path); });
    return choose_weight_files(paths, folder);
  }

  bool has_weights(const std::string& commit) const {
    const fs::path folder = folder_of(commit);
    const FileNames paths = known_paths(commit);
    const auto all_present = [&](const auto& names) {
      return !names.empty() && std::ranges::all_of(names, [&](const auto& name) { return is_file(folder / name); });
    };
    if (!is_gguf(paths)) return all_present(weight_files(paths_on_disk(folder), folder));
    try {
      return all_present(gguf::choose_model(paths, location_.gguf, where_));
    } catch (const Error&) {
      return false;  // A newer commit may have it.
    }
  }

  // Other programs fetch other small files than we do, so this asks only for what nothing runs without.
  bool is_usable(const std::string& commit) const {
    if (is_gguf(known_paths(commit))) return has_weights(commit);
    const fs::path folder = folder_of(commit);
    const bool is_model = !options_.adapter && is_file(folder / "config.json");
    if (!is_model && !is_file(folder / "adapter_config.json")) return false;
    return !options_.weights || has_weights(commit) || !(is_model || options_.adapter);
  }

  Checkpoint as_cached(const std::string& commit) const {
    const fs::path folder = folder_of(commit);
    const FileNames paths = known_paths(commit);
    if (is_gguf(paths)) return open_gguf(folder, gguf::choose_model(paths, location_.gguf, where_), name_);
    Checkpoint checkpoint{folder, name_};
    count_weights(checkpoint, weight_files(paths_on_disk(folder), folder));
    if (const std::optional<Listing> listing = cache_.find_listing(commit)) {
      checkpoint.weight_bytes = total_bytes(*listing, weight_files(paths, folder));
    }
    return checkpoint;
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

  FileNames paths_in(const Listing& listing) const {
    FileNames paths;
    for (const auto& [path, _] : listing) {
      if (stays_inside(path)) paths.insert(path);
    }
    return paths_below(paths, location_.folder);
  }

  const HubFile& listed(const Listing& listing, const std::string& path) const {
    const auto found = listing.find(in_repository(path));
    if (found == listing.end()) fail("the weight file {} is missing from {}", printable(path), where_);
    return found->second;
  }

  uint64_t total_bytes(const Listing& listing, const FileNames& paths) const {
    uint64_t total = 0;
    for (const std::string& path : paths) total += listed(listing, path).size;
    return total;
  }

  bool holds_all(const Version& version, const FileNames& paths) const {
    return std::ranges::all_of(paths, [&](const std::string& path) {
      return cache_.holds(version.commit, in_repository(path), listed(version.listing, path));
    });
  }

  // The weights come last, so that a snapshot that has them has everything.
  Checkpoint fetch_files(const Version& version, const FileNames& paths) {
    const bool is_model = paths.contains("config.json") && !options_.adapter;
    if (paths.empty() && !location_.folder.empty())
      fail("{} has no folder {}", repository_, printable(location_.folder));
    if (!is_model && !paths.contains("adapter_config.json")) {
      if (options_.adapter) fail("{} has no adapter_config.json, so it is not an adapter", where_);
      fail("{} has no config.json, so it is not a model that we can run", where_);
    }
    for (const std::string& path : paths) {
      if (is_small_file(path)) fetch_file(version, path);
    }
    FileNames adapters;
    for (const std::string& folder : options_.adapter_folders) {
      if (paths.contains(folder + "/adapter_config.json")) fetch_file(version, folder + "/adapter_config.json");
      for (const std::string& name : choose_adapter_files(paths_below(paths, folder)))
        adapters.insert(fs::path(folder) / name);
    }

    Checkpoint checkpoint{folder_of(version.commit), name_};
    if (!is_model && !options_.adapter) return checkpoint;  // An adapter that was given as a model, to name its base.
    const FileNames weights = weight_files(paths, checkpoint.folder);
    checkpoint.weight_bytes = total_bytes(version.listing, weights);
    checkpoint.has_weights = !weights.empty() && holds_all(version, weights);
    if (!options_.weights) return checkpoint;
    if (!weights.empty() && !checkpoint.has_weights && options_.before_weights) options_.before_weights(checkpoint);
    for (const std::string& path : adapters) fetch_file(version, path);
    for (const std::string& path : weights) fetch_file(version, path);
    checkpoint.has_weights = !weights.empty();
    return checkpoint;
  }

  // A GGUF file has no small files beside it. Its header takes their place, and is read without being kept.
  Checkpoint fetch_gguf(const Version& version, const FileNames& paths) {
    const std::vector<std::string> parts = gguf::choose_model(paths, location_.gguf, where_);
    const FileNames files(parts.begin(), parts.end());
    if (!holds_all(version, files) && (!options_.weights || options_.before_weights)) {
      Checkpoint checkpoint{folder_of(version.commit), name_, total_bytes(version.listing, files)};
      checkpoint.gguf = std::make_shared<const gguf::Model>(read_headers(version, parts));
      if (!options_.weights) return checkpoint;
      options_.before_weights(checkpoint);
    }
    for (const std::string& path : parts) fetch_file(version, path);
    return open_gguf(folder_of(version.commit), parts, name_);
  }

  std::vector<gguf::FileStart> read_headers(const Version& version, const std::vector<std::string>& parts) {
    std::vector<gguf::FileStart> starts;
    for (const std::string& path : parts) {
      const HubFile& file = listed(version.listing, path);
      const std::string name = printable(fs::path(path).filename().string());
      const auto is_enough = [&](std::string_view start) { return holds_gguf_header(start, file.size, name); };
      starts.push_back({name, client().read_start(version.commit, in_repository(path), file, is_enough), file.size});
    }
    return starts;
  }

  void fetch_file(const Version& version, const std::string& relative_path) {
    const HubFile& file = listed(version.listing, relative_path);
    const std::string path = in_repository(relative_path);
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
  const HubLocation& location_;
  const std::string& repository_;
  std::string where_;  // The repository and the folder.
  std::string name_;   // With the choice of GGUF file.
  const FetchOptions& options_;
  std::string revision_;
  HubCache cache_;
  std::optional<HubClient> client_;
  bool resolved_ = false;  // Whether the Hub was asked for the revision's commit.
};

}  // namespace

Checkpoint fetch_snapshot(const HubSettings& settings, const HubLocation& location, FetchOptions options) {
  if (!options.on_progress) options.on_progress = [](std::string_view, uint64_t, uint64_t) {};
  return SnapshotFetcher(settings, location, options).fetch();
}

}  // namespace stretto
