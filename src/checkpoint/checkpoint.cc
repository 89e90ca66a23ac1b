#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/home.h"
#include "checkpoint/formats/tensor_files.h"
#include "checkpoint/hub/http.h"
#include "checkpoint/hub/snapshot.h"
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

// Removes "owner/name", or a lone name, from the front of `path`.
std::optional<std::string> take_repository(std::string_view& path) {
  const std::string_view first = take_part(path);
  if (!is_hub_name_part(first)) return std::nullopt;
  if (path.empty()) return std::string(first);
  const std::string_view second = take_part(path);
  return is_hub_name_part(second) ? std::optional(strformat("{}/{}", first, second)) : std::nullopt;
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

Checkpoint fetch_url(std::string_view url_path, FetchOptions options) {
  const std::optional<std::string> repository = take_repository(url_path);
  if (!repository || repository->starts_with("datasets/") || repository->starts_with("spaces/")) {
    reject("that address is not a model's page on the Hub");
  }
  const std::string_view view = take_part(url_path);
  if (view == "tree" || view == "blob" || view == "resolve" || view == "commit") {
    const std::string revision = url_decode(take_part(url_path));
    if (!options.revision.empty() && options.revision != revision) {
      reject("the address names the revision {}, but {} was asked for", printable(revision),
             printable(options.revision));
    }
    options.revision = revision;
  }
  return fetch_snapshot(HubSettings::from_environment(), *repository, std::move(options));
}

Checkpoint open_folder(const fs::path& folder, const FetchOptions& options) {
  if (!options.revision.empty()) reject("{} is a folder, and only a model on the Hub has revisions", folder.string());
  refuse_gguf(list_files(folder), folder.string());
  const fs::path name = (fs::absolute(folder) / "").lexically_normal().parent_path().filename();
  return {folder, name, weight_bytes_in(folder)};
}

}  // namespace

Checkpoint fetch_checkpoint(std::string_view folder_or_hub_name, const FetchOptions& options) {
  if (folder_or_hub_name.empty()) reject("the model's name is empty");
  const fs::path path = expand_home(folder_or_hub_name);
  if (is_folder(path)) return open_folder(path, options);
  if (const auto url_path = hub_url_path(folder_or_hub_name)) return fetch_url(*url_path, options);
  if (folder_or_hub_name.find("://") != std::string_view::npos) reject("that address is not on the Hub");
  refuse_gguf({path.filename()}, path.string());
  if (is_file(path)) fail("{} is a file; give the folder that holds it and config.json", path.string());

  const std::optional<std::string> repository = take_repository(folder_or_hub_name);
  if (!repository || !folder_or_hub_name.empty()) fail("there is no folder {}", path.string());
  return fetch_snapshot(HubSettings::from_environment(), *repository, options);
}

}  // namespace stretto
