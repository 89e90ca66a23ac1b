#include "checkpoint/gguf/file_names.h"

#include <algorithm>
#include <functional>

#include "base/ascii.h"
#include "base/error.h"
#include "checkpoint/names.h"

namespace stretto::gguf {
namespace {

constexpr std::string_view kExtension = ".gguf";
constexpr std::string_view kSplitSuffix = "-00000-of-00000.gguf";
constexpr std::string_view kDefaultQuantization = "Q4_K_M";
constexpr size_t kNamesShown = 40;

// The number of parts, if the name ends as that of a split file does, and else 0.
int count_parts(std::string_view path) {
  if (path.size() < kSplitSuffix.size()) return 0;
  const std::string_view suffix = path.substr(path.size() - kSplitSuffix.size());
  const auto fits = [](char letter, char pattern) {
    return pattern == '0' ? letter >= '0' && letter <= '9' : letter == pattern;
  };
  return std::ranges::equal(suffix, kSplitSuffix, fits) ? std::stoi(std::string(suffix.substr(10, 5))) : 0;
}

std::string part_path(std::string_view any_part, int number) {
  const int count = count_parts(any_part);
  if (count == 0) return std::string(any_part);
  return strformat("{}-{:05}-of-{:05}.gguf", any_part.substr(0, any_part.size() - kSplitSuffix.size()), number, count);
}

std::string stem_of(std::string_view path) { return lower_case(model_name(path)); }

// Whether `word` is in `stem` between separators. Q4_K is not in Q4_K_M, nor F16 in BF16.
bool has_word(std::string_view stem, std::string_view word) {
  for (size_t at = stem.find(word); at != std::string_view::npos; at = stem.find(word, at + 1)) {
    const size_t end = at + word.size();
    const bool starts = at == 0 || stem[at - 1] == '-' || stem[at - 1] == '.' || stem[at - 1] == '_';
    if (starts && (end == stem.size() || stem[end] == '-' || stem[end] == '.')) return true;
  }
  return false;
}

// Drops the models for which `unwanted` holds, unless that is all of them.
void prefer_others(std::vector<std::string>& models, const std::function<bool(const std::string& stem)>& unwanted) {
  const auto holds = [&](const std::string& path) { return unwanted(stem_of(path)); };
  if (!std::ranges::all_of(models, holds)) std::erase_if(models, holds);
}

// Each by its first part. Vision projectors and importance matrices are not models.
std::vector<std::string> list_models(const FileNames& paths) {
  FileNames models;
  for (const std::string& path : paths) {
    if (!has_extension(path)) continue;
    const std::string stem = stem_of(path);
    const bool companion = has_word(stem, "mmproj") || stem.starts_with("imatrix") || stem.ends_with(".imatrix");
    if (!companion && !stem.starts_with('.')) models.insert(part_path(path, 1));
  }
  return {models.begin(), models.end()};
}

std::vector<std::string> find_models(std::vector<std::string> models, std::string_view quantization) {
  const std::string word = lower_case(quantization);
  if (!word.empty()) std::erase_if(models, [&](const std::string& path) { return !has_word(stem_of(path), word); });
  // A drafter may lie beside its target, and an "Unsloth Dynamic" variant beside the plain quantization.
  for (const char* kind : {"mtp-", "dflash-", "dspark-", "eagle3-"}) {
    prefer_others(models, [&](const std::string& stem) { return stem.starts_with(kind); });
  }
  if (!word.empty()) prefer_others(models, [&](const std::string& stem) { return has_word(stem, "ud-" + word); });
  return models;
}

std::string list_names(std::vector<std::string> paths) {
  if (paths.size() > kNamesShown) {
    paths.resize(kNamesShown);
    paths.back() = "and more";
  }
  std::ranges::transform(paths, paths.begin(), printable);
  return join(paths, ", ");
}

}  // namespace

bool has_extension(std::string_view path) { return lower_case(path).ends_with(kExtension); }

std::string model_name(std::string_view path) {
  if (has_extension(path)) path.remove_suffix(count_parts(path) > 0 ? kSplitSuffix.size() : kExtension.size());
  return std::string(path.substr(path.rfind('/') + 1));
}

bool is_only_format(const FileNames& paths) {
  const auto is_other_format = [](const std::string& path) {
    return path.find('/') == std::string::npos && (path.ends_with(".safetensors") || path.starts_with("pytorch_model"));
  };
  return std::ranges::any_of(paths, has_extension) && std::ranges::none_of(paths, is_other_format);
}

std::vector<std::string> parts_of(const std::string& path) {
  std::vector<std::string> parts(std::max(count_parts(path), 1));
  for (int i = 0; i < std::ssize(parts); ++i) parts[i] = part_path(path, i + 1);
  return parts;
}

std::vector<std::string> choose_model(const FileNames& paths, std::string_view wanted, std::string_view where) {
  if (has_extension(wanted) && paths.contains(wanted)) return parts_of(std::string(wanted));
  const std::vector<std::string> models = list_models(paths);
  if (models.empty()) fail("{} has no model in GGUF", where);
  std::vector<std::string> found = find_models(models, wanted);
  if (wanted.empty() && found.size() > 1) {
    if (auto usual = find_models(models, kDefaultQuantization); !usual.empty()) found = std::move(usual);
  }
  if (found.empty()) fail("{} has no GGUF file for {}; it has {}", where, printable(wanted), list_names(models));
  if (found.size() > 1) {
    fail("{0} has several GGUF models; name one as {0}:QUANTIZATION or {0}:FILE, from {1}", where, list_names(found));
  }
  return parts_of(found.front());
}

}  // namespace stretto::gguf
