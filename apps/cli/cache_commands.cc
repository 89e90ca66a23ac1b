// `pull`, `list` and `rm`: the models in the download cache, which huggingface_hub shares.
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <functional>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json.h"
#include "checkpoint/hub/settings.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/status_line.h"
#include "engine/open_model.h"

namespace stretto::cli {
namespace {

namespace fs = std::filesystem;

struct CachedModel {
  std::string name;
  fs::path folder;
  uint64_t bytes = 0;
};

// Snapshots link to blobs, so only the files that are not links count.
uint64_t folder_bytes(const fs::path& folder) {
  uint64_t bytes = 0;
  for (const fs::directory_entry& entry :
       fs::recursive_directory_iterator(folder, fs::directory_options::skip_permission_denied)) {
    if (!entry.is_symlink() && entry.is_regular_file()) bytes += entry.file_size();
  }
  return bytes;
}

// The model owner/name lies in the folder models--owner--name. The Hub allows no double hyphen in a name.
std::vector<CachedModel> cached_models() {
  constexpr std::string_view kPrefix = "models--";
  const fs::path cache = HubSettings::from_environment().cache;
  std::vector<CachedModel> models;
  if (!fs::exists(cache)) return models;
  for (const fs::directory_entry& entry : fs::directory_iterator(cache)) {
    std::string name = entry.path().filename().string();
    if (!name.starts_with(kPrefix) || !entry.is_directory()) continue;
    name.erase(0, kPrefix.size());
    if (const size_t slash = name.find("--"); slash != std::string::npos) name.replace(slash, 2, "/");
    models.push_back({std::move(name), entry.path(), folder_bytes(entry.path())});
  }
  std::ranges::sort(models, {}, &CachedModel::name);
  return models;
}

bool user_agrees(const std::string& question) {
  Output::messages().write_text(question + " [y/N] ");
  Input input(kStandardInput);
  std::optional<std::string> answer;
  while (!answer && !input.exhausted()) answer = input.read_line(std::chrono::seconds(1));
  if (!answer || !isatty(STDIN_FILENO)) Output::messages().write("\n");
  const std::string word = lower_case(trim(answer.value_or("")));
  return word == "y" || word == "yes";
}

}  // namespace

int run(const PullCommand& command) {
  StatusLine status;
  EngineOptions options = command.engine;
  options.on_progress = std::bind_front(&StatusLine::show_file, &status);
  const ModelFiles files = fetch_model(options, /*with_weights=*/true);
  status.clear();
  Output::results().write_text(files.folder.string() + "\n");
  return kExitSuccess;
}

int run(const ListCommand& command) {
  const std::vector<CachedModel> models = cached_models();
  if (command.json) {
    Json list = Json::array();
    for (const CachedModel& model : models)
      list.push_back({{"name", model.name}, {"bytes", model.bytes}, {"folder", model.folder.string()}});
    Output::results().write_json_line(dump_json(list));
    return kExitSuccess;
  }
  size_t width = 0;
  for (const CachedModel& model : models) width = std::max(width, model.name.size());
  for (const CachedModel& model : models)
    Output::results().write_text(strformat("{:<{}}  {:>8}\n", model.name, width, format_bytes(model.bytes)));
  if (models.empty()) Output::messages().write("No model has been downloaded; `stretto pull MODEL` fetches one.\n");
  return kExitSuccess;
}

int run(const RemoveCommand& command) {
  const std::vector<CachedModel> models = cached_models();
  const auto model = std::ranges::find(models, command.model, &CachedModel::name);
  if (model == models.end()) reject("{} is not in the download cache; `stretto list` shows what is", command.model);
  const std::string question = strformat("Remove {} ({})? Other programs that use the Hugging Face cache lose it too.",
                                         model->name, format_bytes(model->bytes));
  if (!command.yes && !user_agrees(question)) fail("{} was kept; --yes removes it without asking", model->name);
  fs::remove_all(model->folder);
  Output::messages().write_text(strformat("Removed {}\n", model->name));
  return kExitSuccess;
}

}  // namespace stretto::cli
