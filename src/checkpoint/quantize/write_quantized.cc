#include <algorithm>
#include <optional>

#include "base/dequantize.h"
#include "base/error.h"
#include "base/home.h"
#include "base/json.h"
#include "checkpoint/formats/quantization_config.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/formats/tensor_files.h"
#include "checkpoint/names.h"
#include "checkpoint/quantize/quantize.h"
#include "checkpoint/quantize/quantizer.h"

namespace stretto {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWeightsFile = "model.safetensors";
constexpr std::string_view kWeight = ".weight";
constexpr size_t kBlockBytes = 32 << 20;  // Of the source, in memory at once.

// A source tensor, and what it becomes.
struct Item {
  std::string name;
  Tensor source;
  std::vector<std::string> planes;  // If it is quantized: the names of its codes, scales and biases.
  CalibratedModule plan;            // If it is quantized: its format, and the rows that are rounded already.
};

std::string module_of(const std::string& tensor) {
  return tensor.ends_with(kWeight) ? tensor.substr(0, tensor.size() - kWeight.size()) : tensor;
}

bool is_expert_stack(const std::string& name, const Tensor& tensor) {
  return tensor.shape.size() == 3 && name.find(".experts.") != std::string::npos && plain_view(tensor);
}

// The FP8 layout has a module for each expert and projection.
void split_experts(const std::string& module, const Tensor& stack, std::vector<Item>& items) {
  const std::string prefix = module.substr(0, module.rfind('.'));
  std::vector<std::string> projections = {module.substr(prefix.size() + 1)};
  if (projections[0] == "gate_up_proj") projections = {"gate_proj", "up_proj"};
  const int64_t parts = stack.shape[0] * std::ssize(projections);
  if (stack.shape[1] % std::ssize(projections) != 0) fail("{} has an odd number of rows", printable(module));
  const Shape shape = {stack.shape[1] / std::ssize(projections), stack.shape[2]};
  const size_t bytes = stack.bytes.size() / parts;
  for (int64_t part = 0; part < parts; ++part) {
    items.push_back(
        {strformat("{}.{}.{}.weight", prefix, part / projections.size(), projections[part % projections.size()]),
         {stack.type, shape, stack.bytes.subspan(part * bytes, bytes), stack.owner}});
  }
}

std::vector<Item> plan_items(const TensorMap& tensors, WeightFormat format) {
  std::vector<Item> items;
  for (const auto& [name, tensor] : tensors) {
    if (name.ends_with(".scales")) refuse_requantizing(name, "MLX affine");
    if (name.ends_with("_scale_2") || name.ends_with("_global_scale")) refuse_requantizing(name, "NVFP4");
    if (format == WeightFormat::kFp8 && is_expert_stack(name, tensor)) {
      split_experts(module_of(name), tensor, items);
    } else {
      items.push_back({name, tensor});
    }
  }
  for (Item& item : items) {
    if (item.source.type == DType::kE4m3) refuse_requantizing(item.name, "FP8");
    const std::string module = module_of(item.name);
    const std::optional<WeightView> view = plain_view(item.source);
    const bool is_matrix = item.source.shape.size() == 2 && module != item.name;
    if (!view || !(is_matrix || is_expert_stack(item.name, item.source))) continue;
    if (!should_quantize(module, view->cols, format)) continue;
    item.plan.format = format;
    item.planes = format == WeightFormat::kFp8
                      ? std::vector{module + ".weight", module + ".weight_scale"}
                      : std::vector{module + ".weight", module + ".scales", module + ".biases"};
  }
  return items;
}

std::vector<TensorDeclaration> declare_tensors(const std::vector<Item>& items) {
  std::vector<TensorDeclaration> declared;
  for (const auto& [name, source, planes, plan] : items) {
    const WeightFormat format = plan.format;
    if (planes.empty()) {
      declared.push_back({name, source.type, source.shape});
    } else if (format == WeightFormat::kFp8) {
      declared.push_back({planes[0], DType::kE4m3, source.shape});
      declared.push_back({planes[1], DType::kBf16, with_last(source.shape, 1)});
    } else {
      const int64_t cols = source.shape.back();
      declared.push_back({planes[0], DType::kU32, with_last(source.shape, cols * value_bits(format) / 32)});
      declared.push_back({planes[1], DType::kBf16, with_last(source.shape, cols / kAffineGroupSize)});
      declared.push_back({planes[2], DType::kBf16, with_last(source.shape, cols / kAffineGroupSize)});
    }
  }
  return declared;
}

// `on_block` is told how many bytes of the source each block took.
void write_item(const Item& item, SafetensorsWriter& writer, const std::function<void(size_t)>& on_block) {
  const std::optional<WeightView> view = item.planes.empty() ? std::nullopt : plain_view(item.source);
  if (!view) {
    for (std::span<const std::byte> rest = item.source.bytes; !rest.empty();) {
      const size_t bytes = std::min(kBlockBytes, rest.size());
      writer.append(item.name, rest.first(bytes));
      rest = rest.subspan(bytes);
      on_block(bytes);
    }
    return;
  }
  const auto block_rows = static_cast<int>(std::max(kBlockBytes / view->values.stride, size_t{1}));
  for (int row = 0; row < view->rows;) {
    const auto next = item.plan.rounded.lower_bound(row);
    const int gap = (next == item.plan.rounded.end() ? view->rows : next->first) - row;
    const WeightView block =
        gap == 0 ? next->second
                 : quantize_matrix(view->row_range(row, std::min(gap, block_rows)), item.plan.format, item.name);
    const std::array planes = {block.values, block.scales, block.biases};
    for (size_t i = 0; i < item.planes.size(); ++i) {
      writer.append(item.planes[i], {planes[i].data, planes[i].stride * block.rows});
    }
    row += block.rows;
    on_block(block.rows * view->values.stride);
  }
}

void adopt(const CalibratedModules& modules, std::vector<Item>& items) {
  size_t adopted = 0;
  for (Item& item : items) {
    const auto found = modules.find(module_of(item.name));
    if (found == modules.end() || item.planes.empty()) continue;
    item.plan = found->second;
    ++adopted;
  }
  STRETTO_CHECK(adopted == modules.size());
}

Json compressed_tensors_config(const std::vector<Item>& items) {
  Json ignored = Json::array();
  for (const Item& item : items) {
    if (item.planes.empty() && item.source.shape.size() == 2) ignored.push_back(module_of(item.name));
  }
  // A head that is tied to the embedding table is in no file.
  if (std::ranges::none_of(items, [](const Item& item) { return item.name.ends_with("lm_head.weight"); })) {
    ignored.push_back("lm_head");
  }
  const Json weights = {
      {"num_bits", 8}, {"type", "float"}, {"strategy", "channel"}, {"symmetric", true}, {"dynamic", false}};
  return {{"quant_method", "compressed-tensors"},
          {"format", "float-quantized"},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", {{"targets", Json::array({"Linear"})}, {"weights", weights}}}}},
          {"ignore", ignored}};
}

std::string quantized_config(Json config, const std::vector<Item>& items, WeightFormat format) {
  if (format == WeightFormat::kFp8) {
    config["quantization_config"] = compressed_tensors_config(items);
  } else {
    const auto layout_of = [](WeightFormat affine) -> Json {
      return {{"group_size", kAffineGroupSize}, {"bits", value_bits(affine)}, {"mode", "affine"}};
    };
    Json layout = layout_of(format);
    for (const Item& item : items) {
      if (!item.planes.empty() && item.plan.format != format)
        layout[module_of(item.name)] = layout_of(item.plan.format);
    }
    for (const char* key : {"quantization", "quantization_config"}) config[key] = layout;
  }
  return config.dump(2) + '\n';
}

// The tokenizer, templates, licence and the like, but no weights in another form.
bool is_companion(const fs::path& name) {
  constexpr auto kExtensions = std::to_array<std::string_view>({"", ".json", ".jinja", ".txt", ".model", ".md", ".py"});
  return !name.string().starts_with('.') && !name.string().ends_with(".index.json") && name != "config.json" &&
         std::ranges::find(kExtensions, name.extension().string()) != kExtensions.end();
}

// A cloned repository may link to any file of its user's, and a quantized folder is often uploaded. In the Hub's cache
// every file is a link, to somewhere else in the cache.
void refuse_outside_link(const fs::path& source, const fs::path& name) {
  std::error_code error;
  fs::path home = fs::canonical(source, error);
  const fs::path repository = home.parent_path().parent_path();
  if (home.parent_path().filename() == "snapshots" && repository.filename().string().starts_with("models--")) {
    home = repository.parent_path();
  }
  const fs::path file = fs::canonical(source / name, error);
  check_io(error, "read", source / name);
  if (std::ranges::mismatch(home, file).in1 != home.end()) {
    fail("{} is a link that leaves its folder; put a copy in its place, or remove it", (source / name).string());
  }
}

void copy_companions(const fs::path& source, const fs::path& target) {
  const auto copy = [&](const fs::path& name) {
    refuse_outside_link(source, name);
    write_file(target / name, as_text(MappedFile(source / name).bytes()));
  };
  for (const std::string& name : list_files(source)) {
    if (is_companion(name)) copy(name);
  }
  for (const fs::path folder : {"linear_spec_lora", "additional_chat_templates"}) {
    if (!is_folder(source / folder)) continue;
    make_folders(target / folder);
    for (const std::string& name : list_files(source / folder)) copy(folder / name);
  }
}

// A folder that is filled under another name, and removed unless it is published. A killed process cannot remove its
// own, so each holds the lock of a file in it, and the next for the same target clears away those that are unlocked.
class StagedFolder {
 public:
  explicit StagedFolder(const fs::path& target) : target_(target), path_(temporary_beside(target)) {
    remove_abandoned();
    make_folders(path_);
    lock_.emplace(path_ / kLockFile, File::Mode::kWrite);
    if (lock_->try_lock() == File::Lock::kHeld) lock_->write_at(0, "locked\n");
  }
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;

  ~StagedFolder() {
    lock_.reset();
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

  // Fails if another has filled the target meanwhile.
  void publish() {
    fs::remove(path_ / kLockFile);
    lock_.reset();
    rename_path(path_, target_);
  }

 private:
  static constexpr std::string_view kLockFile = ".staging.lock";

  // A lock file is empty until it has been locked, so that a folder which is only just being made is left alone.
  void remove_abandoned() const {
    const std::string prefix = strformat(".{}.", target_.filename().string());
    std::error_code ignored;
    for (const fs::path& folder : fs::directory_iterator(target_.parent_path() / ".", ignored)) {
      if (!folder.filename().string().starts_with(prefix) || size_of(folder / kLockFile).value_or(0) == 0) continue;
      try {
        if (File(folder / kLockFile, File::Mode::kRead).try_lock() == File::Lock::kHeld)
          fs::remove_all(folder, ignored);
      } catch (const Error&) {
        continue;  // It is another user's, or has just been published.
      }
    }
  }

  fs::path target_;
  fs::path path_;
  std::optional<File> lock_;
};

void write_folder(const fs::path& source, const fs::path& target, WeightFormat format,
                  const std::function<CalibratedModules()>& calibrate, const ProgressCallback& on_progress) {
  check_quantize_target(format);
  if (target.empty()) reject("the name of the folder to write is empty");
  const fs::path folder = (expand_home(target.string()) / "").parent_path();
  std::error_code missing;
  if (fs::exists(fs::symlink_status(folder, missing))) reject("{} already exists; name a new folder", folder.string());

  const Config config = Config::load(source / "config.json");
  const QuantizationConfig refuses_other_methods(config);
  const TensorFiles files = TensorFiles::open(source);
  std::vector<Item> items = plan_items(files.tensors, format);
  uint64_t total = 0;
  for (const Item& item : items) total += item.source.bytes.size();

  if (calibrate) {
    copy_companions(source, StagedFolder(folder).path());  // A trial, so that what would fail later fails now.
    adopt(calibrate(), items);
  }

  StagedFolder staged(folder);
  write_file(staged.path() / "config.json", quantized_config(config.json(), items, format));
  copy_companions(source, staged.path());
  SafetensorsWriter writer(staged.path() / kWeightsFile, declare_tensors(items));
  uint64_t done = 0;
  for (const Item& item : items) {
    write_item(item, writer, [&](size_t bytes) {
      files.release_pages();
      if (on_progress) on_progress(kWeightsFile, done += bytes, total);
    });
  }
  writer.finish();
  staged.publish();
}

}  // namespace

void write_quantized(const fs::path& source, const fs::path& target, WeightFormat format,
                     const ProgressCallback& on_progress) {
  write_folder(source, target, format, {}, on_progress);
}

void write_calibrated(const fs::path& source, const fs::path& target,
                      const std::function<CalibratedModules()>& calibrate, const ProgressCallback& on_progress) {
  write_folder(source, target, WeightFormat::kAffine4, calibrate, on_progress);
}

}  // namespace stretto
