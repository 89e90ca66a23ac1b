#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/home.h"
#include "checkpoint/formats/tensor_files.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/hub/http.h"
#include "checkpoint/hub/snapshot.h"
#include "checkpoint/local_files.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxHubNameBytes = 96;

// Removes the text up to the next slash from `path`, and returns it.
std::string_view take_part(std::string_view& path) {
  const std::string_view part = path.substr(0, path.find('/'));
  path.remove_prefix(std::min(part.size() + 1, path.size()));
  return part;
}

bool is_hub_name_part(std::string_view part) {
  const auto is_mark = [](char letter) { return letter == '-' || letter == '.'; };
  return !part.empty() && part.size() <= kMaxHubNameBytes && std::ranges::all_of(part, is_name_character) &&
         !is_mark(part.front()) && !is_mark(part.back()) && part.find("--") == std::string_view::npos &&
         part.find("..") == std::string_view::npos;
}

// Removes "owner/name", or a lone name, from the front of `path`, with any ":quantization" after it.
std::optional<HubLocation> take_repository(std::string_view& path) {
  const size_t second_slash = path.find('/', std::min(path.find('/'), path.size()) + 1);
  const size_t end = std::min({second_slash, path.find_first_of("@:"), path.size()});
  std::string_view name = path.substr(0, end);
  if (name.ends_with('/')) name.remove_suffix(1);
  const size_t slash = name.find('/');
  if (!is_hub_name_part(name.substr(0, slash)) || !is_hub_name_part(name.substr(slash + 1))) return std::nullopt;
  HubLocation location{.repository = std::string(name)};
  path.remove_prefix(end);
  if (path.starts_with(':')) {
    location.gguf = std::exchange(path, "").substr(1);
    if (location.gguf.empty()) return std::nullopt;
  }
  if (path.starts_with('/')) path.remove_prefix(1);
  return location;
}

// The Hub's own refs have slashes, which addresses may or may not escape.
std::string take_revision(std::string_view& path) {
  const int parts = path.starts_with("refs/pr/") || path.starts_with("refs/convert/") ? 3 : 1;
  std::string revision = url_decode(take_part(path));
  for (int i = 1; i < parts; ++i) revision.append("/").append(take_part(path));
  return revision;
}

// What follows the host, if `text` is the address of a page on the Hub.
std::optional<std::string_view> hub_url_path(std::string_view text) {
  const std::string mirror = environment_value({"HF_ENDPOINT"});
  const auto remove = [&](std::string_view prefix) {
    const bool found = !prefix.empty() && text.starts_with(prefix);
    if (found) text.remove_prefix(prefix.size());
    return found;
  };
  if (!remove("hf://") && !remove(mirror.empty() || mirror.ends_with('/') ? mirror : mirror + '/')) {
    if (!remove("https://")) remove("http://");
    remove("www.");
    if (!remove("huggingface.co/") && !remove("hf.co/")) return std::nullopt;
  }
  return text.substr(0, text.find_first_of("?#"));
}

// A page's path is owner/name/tree/revision/folder, or has "blob" or "resolve" before a file. That of an hf:// address
// is owner/name@revision/folder.
Checkpoint fetch_url(std::string_view url_path, bool is_page, FetchOptions options) {
  if (!is_page && url_path.starts_with("models/") && std::ranges::count(url_path, '/') > 1) take_part(url_path);
  std::optional<HubLocation> location = take_repository(url_path);
  if (!location || location->repository.starts_with("datasets/") || location->repository.starts_with("spaces/")) {
    reject("that address is not a model's page on the Hub");
  }
  std::string revision;
  std::string_view rest = url_path;
  const std::string_view view = take_part(rest);
  const bool names_file = view == "blob" || view == "resolve" || view == "raw";
  if (url_path.starts_with('@')) {
    url_path.remove_prefix(1);
    revision = take_revision(url_path);
  } else if (names_file || view == "tree" || view == "commit") {
    revision = take_revision(url_path = rest);
  } else if (is_page) {
    url_path = "";  // Another tab of the page, such as its discussions.
  }
  if (!revision.empty() && !options.revision.empty() && options.revision != revision) {
    reject("the address names the revision {}, but {} was asked for", printable(revision), printable(options.revision));
  }
  if (!revision.empty()) options.revision = revision;

  if (url_path.ends_with('/')) url_path.remove_suffix(1);
  const fs::path inside = url_decode(url_path);
  if (!inside.empty() && !stays_inside(inside.string())) reject("that address leaves its repository");
  const bool is_gguf = gguf::has_extension(inside.string());
  if (is_gguf) location->gguf = inside.filename();
  const bool is_other_file = names_file || inside.extension() == ".json" || inside.extension() == ".safetensors";
  location->folder = is_gguf || is_other_file ? inside.parent_path() : inside;
  return fetch_snapshot(HubSettings::from_environment(), *location, std::move(options));
}

// `wanted` chooses among GGUF files, and may be empty.
Checkpoint open_folder(const fs::path& folder, std::string_view wanted, const FetchOptions& options) {
  if (!options.revision.empty()) reject("{} is on disk, and only a model on the Hub has revisions", folder.string());
  const FileNames names = list_files(folder);
  if (!wanted.empty() || gguf::is_only_format(names)) {
    const std::vector<std::string> parts = gguf::choose_model(names, wanted, folder.string());
    return open_gguf(folder, parts, gguf::model_name(parts.front()));
  }
  Checkpoint checkpoint{folder, (fs::absolute(folder) / "").lexically_normal().parent_path().filename()};
  count_weights(checkpoint, options.adapter ? choose_adapter_files(names) : choose_weight_files(names, folder));
  return checkpoint;
}

}  // namespace

Checkpoint fetch_checkpoint(std::string_view location, const FetchOptions& options) {
  if (location.empty()) reject("the model's name is empty");
  const fs::path path = expand_home(location);
  if (is_folder(path)) return open_folder(path, "", options);
  if (is_file(path)) {
    // Some programs keep GGUF files under a hash, with no extension.
    if (!gguf::has_extension(path.string()) && !as_text(MappedFile(path).bytes()).starts_with("GGUF")) {
      fail("{} is a file, and not in GGUF; give the folder that holds it and config.json", path.string());
    }
    if (!options.revision.empty()) reject("{} is on disk, and only a model on the Hub has revisions", path.string());
    return open_gguf(path.parent_path(), gguf::parts_of(path.filename()), gguf::model_name(path.filename().string()));
  }
  if (const auto url_path = hub_url_path(location))
    return fetch_url(*url_path, !location.starts_with("hf://"), options);
  if (location.find("://") != std::string_view::npos) reject("that address is not on the Hub");
  if (const size_t colon = location.rfind(':'); colon != std::string_view::npos) {
    const fs::path folder = expand_home(location.substr(0, colon));
    if (is_folder(folder)) return open_folder(folder, location.substr(colon + 1), options);
  } else if (gguf::has_extension(location)) {
    fail("there is no GGUF file {}; one on the Hub is named as owner/repository:{}", path.string(),
         path.filename().string());
  }

  const std::optional<HubLocation> on_hub = take_repository(location);
  if (!on_hub || !location.empty()) fail("there is no folder {}", path.string());
  return fetch_snapshot(HubSettings::from_environment(), *on_hub, options);
}

}  // namespace stretto
