#include "engine/calibration.h"

#include <array>

#include "base/error.h"
#include "base/home.h"
#include "base/keyed_random.h"
#include "base/log.h"
#include "base/text_file.h"
#include "calibrate/calibrate.h"
#include "checkpoint/formats/tensor_files.h"
#include "checkpoint/formats/weight_files.h"
#include "checkpoint/hub/settings.h"
#include "engine/text_files.h"

namespace stretto {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCalibrated = "int4-calibrated";
constexpr size_t kLeastTokens = 256;

calibrate::Job make_job(const ModelFiles& files, const EngineOptions& options) {
  const Tokenizer tokenizer = load_text_files(files, options).tokenizer;
  calibrate::Job job{.folder = files.folder,
                     .config = files.config,
                     .prefix = tokenizer.encode("", /*add_special_tokens=*/true),
                     .threads = options.threads,
                     .on_progress = options.on_progress};
  if (options.calibration.empty()) return job;

  std::string text = read_text_file(expand_home(options.calibration));
  std::erase(text, '\r');
  try {
    job.text = tokenizer.encode(text, /*add_special_tokens=*/false);
  } catch (const Error& error) {
    reject("cannot read the calibration text {}: {}", options.calibration, error.what());
  }
  if (job.text.size() < kLeastTokens) {
    reject("the calibration text {} has {} tokens; it needs at least {}, and some thousands are better",
           options.calibration, job.text.size(), kLeastTokens);
  }
  return job;
}

void write_job(const calibrate::Job& job, const fs::path& folder) {
  write_calibrated(
      job.folder, folder, [&] { return calibrate::calibrate(job); }, job.on_progress);
}

// The weights are known by their files' paths, sizes and times, since reading them all would slow every load.
fs::path cache_folder(const calibrate::Job& job) {
  uint64_t hash = calibrate::kRecipeVersion;
  const auto add = [&](const auto& values) {
    for (const auto value : values) hash = mix(hash ^ static_cast<uint64_t>(value));
    hash = mix(hash);
  };
  FileNames names = choose_weight_files(list_files(job.folder), job.folder);
  names.insert("config.json");
  for (const std::string& name : names) {
    std::error_code error;
    const fs::path file = fs::canonical(job.folder / name, error);
    check_io(error, "read", job.folder / name);
    add(file.string());
    add(std::array<int64_t, 2>{static_cast<int64_t>(fs::file_size(file)),
                               static_cast<int64_t>(fs::last_write_time(file).time_since_epoch().count())});
  }
  add(job.text);
  add(job.prefix);
  return expand_home(environment_value({"XDG_CACHE_HOME"}, "~/.cache")) / "stretto" / "calibrated" /
         strformat("{:016x}", hash);
}

}  // namespace

bool wants_calibration(const EngineOptions& options) {
  const bool wanted = options.quantize == kCalibrated;
  if (!wanted && !options.calibration.empty())
    reject("calibration is only for quantize {}, not {}", kCalibrated, options.quantize);
  if (options.draft_quantize == kCalibrated)
    reject("draft_quantize cannot be {}; expected none, fp8, int8 or int4", kCalibrated);
  if (wanted && !options.adapter.empty())
    reject("an adapter cannot be merged into {} weights; use int8 or int4", kCalibrated);
  return wanted;
}

void write_calibrated_model(const ModelFiles& files, const EngineOptions& options, const fs::path& folder) {
  write_job(make_job(files, options), folder);
}

std::unique_ptr<Weights> open_calibrated_weights(const ModelFiles& files, const EngineOptions& options) {
  const calibrate::Job job = make_job(files, options);
  const fs::path folder = cache_folder(job);
  if (!is_folder(folder)) {
    log_message(LogLevel::kInfo,
                strformat("Calibrating, which is done once. The result is kept in {}", folder.string()));
    try {
      write_job(job, folder);
    } catch (const Error&) {
      if (!is_folder(folder)) throw;  // Otherwise another process made the same result first.
    }
  }
  return open_weights(folder, Config::load(folder / "config.json"));
}

}  // namespace stretto
