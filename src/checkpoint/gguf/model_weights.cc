// Undoes what llama.cpp's converter does to tensors: it renames them, fuses some, and reorders or shifts others.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>

#include "base/dequantize.h"
#include "base/error.h"
#include "base/floats.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/planes.h"
#include "checkpoint/tensor_table.h"

namespace stretto::gguf {
namespace {

// A name in the file and in transformers. One that ends in a dot stands for both a module's weight and its bias.
struct Renaming {
  std::string_view from;
  std::string_view to;
  std::string_view architecture;  // If it holds only for those whose names start so. The first match counts.
};

// "~" stands for the prefix of the model's body.
constexpr Renaming kModelNames[] = {
    {"token_embd.", "~embed_tokens."},
    {"output_norm.", "~norm."},
    {"output.", "lm_head."},
    {"per_layer_token_embd.", "~embed_tokens_per_layer."},
    {"per_layer_model_proj.", "~per_layer_model_projection."},
    {"per_layer_proj_norm.", "~per_layer_projection_norm."},
    {"nextn.pre_projection.", "pre_projection."},
    {"nextn.post_projection.", "post_projection."},
    {"enc.output_norm.", "input_norm.", "eagle3"},
    {"enc.output_norm.", "hidden_norm.", "dflash"},
    {"markov_w1.", "markov_head.markov_w1."},
    {"markov_w2.", "markov_head.markov_w2."},
    {"conf_proj.", "confidence_head.proj."},
    {"selector_predecessor.weight", "candidate_selector.predecessor_codebook"},
    {"selector_successor.weight", "candidate_selector.successor_codebook"},
    {"selector_hidden.", "candidate_selector.hidden_projection."},
};

constexpr Renaming kLayerNames[] = {
    {"ffn_norm.", "pre_feedforward_layernorm.", "gemma4"},
    {"ffn_gate_inp.weight", "router.proj.weight", "gemma4"},
    {"ffn_gate_inp.scale", "router.scale", "gemma4"},
    {"ffn_down_exps.scale", "router.per_expert_scale", "gemma4"},
    {"ffn_gate_up_exps.", "experts.gate_up_proj.", "gemma4"},
    {"ffn_gate_exps.", "experts.gate_proj.", "gemma4"},
    {"ffn_up_exps.", "experts.up_proj.", "gemma4"},
    {"ffn_down_exps.", "experts.down_proj.", "gemma4"},
    {"post_ffw_norm.", "post_feedforward_layernorm."},
    {"post_ffw_norm_1.", "post_feedforward_layernorm_1."},
    {"post_ffw_norm_2.", "post_feedforward_layernorm_2."},
    {"pre_ffw_norm_2.", "pre_feedforward_layernorm_2."},
    {"layer_output_scale.weight", "layer_scalar"},
    {"inp_gate.", "per_layer_input_gate."},
    {"proj.", "per_layer_projection."},
    {"post_norm.", "post_per_layer_input_norm."},

    {"attn_norm.", "input_layernorm."},
    {"attn_norm_2.", "hidden_norm."},
    {"attn_q.", "self_attn.q_proj."},
    {"attn_k.", "self_attn.k_proj."},
    {"attn_v.", "self_attn.v_proj."},
    {"attn_output.", "self_attn.o_proj."},
    {"attn_q_norm.", "self_attn.q_norm."},
    {"attn_k_norm.", "self_attn.k_norm."},
    {"post_attention_norm.", "post_attention_layernorm."},
    {"ffn_norm.", "post_attention_layernorm."},
    {"ffn_gate.", "mlp.gate_proj."},
    {"ffn_up.", "mlp.up_proj."},
    {"ffn_down.", "mlp.down_proj."},
    {"ffn_gate_inp.", "mlp.gate."},
    {"ffn_gate_up_exps.", "mlp.experts.gate_up_proj."},
    {"ffn_gate_exps.", "mlp.experts.gate_proj."},
    {"ffn_up_exps.", "mlp.experts.up_proj."},
    {"ffn_down_exps.", "mlp.experts.down_proj."},
    {"ffn_gate_inp_shexp.", "mlp.shared_expert_gate."},
    {"ffn_gate_shexp.", "mlp.shared_expert.gate_proj."},
    {"ffn_up_shexp.", "mlp.shared_expert.up_proj."},
    {"ffn_down_shexp.", "mlp.shared_expert.down_proj."},

    {"attn_qkv.", "linear_attn.in_proj_qkv."},
    {"attn_gate.", "linear_attn.in_proj_z."},
    {"ssm_alpha.", "linear_attn.in_proj_a."},
    {"ssm_beta.", "linear_attn.in_proj_b."},
    {"ssm_conv1d.", "linear_attn.conv1d."},
    {"ssm_dt.bias", "linear_attn.dt_bias"},
    {"ssm_a", "linear_attn.A_log"},
    {"ssm_norm.", "linear_attn.norm."},
    {"ssm_out.", "linear_attn.out_proj."},

    {"attn_conv_base", "attention_conv.base_kernel"},
    {"attn_conv_proj.", "attention_conv.kernel_projection."},
    {"ffn_conv_base", "mlp_conv.base_kernel"},
    {"ffn_conv_proj.", "mlp_conv.kernel_projection."},
};

// The parts of Qwen3.5's MTP head that the file keeps in the head's layer.
constexpr Renaming kMtpNames[] = {
    {"nextn.eh_proj.", "mtp.fc."},
    {"nextn.enorm.", "mtp.pre_fc_norm_embedding."},
    {"nextn.hnorm.", "mtp.pre_fc_norm_hidden."},
    {"nextn.shared_head_norm.", "mtp.norm."},
};

// From `first` on, a dimension holds runs of `outer * inner` units. In each run the file has transposed transformers'
// [outer, inner] to [inner, outer].
struct Transposition {
  int64_t outer = 1;
  int64_t inner = 1;
  int64_t unit = 1;  // The rows or columns that move together.
  int64_t first = 0;

  bool is_identity() const { return outer == 1 || inner == 1; }
  bool fits(int64_t size) const {
    return is_identity() || (size >= first && (size - first) % (outer * inner * unit) == 0);
  }

  int64_t in_file(int64_t index) const {
    if (index < first) return index;
    const int64_t place = (index - first) / unit % (outer * inner);
    return index + (place % inner * outer + place / inner - place) * unit;
  }
};

struct Entry {
  Shape shape;
  const TensorType* type = nullptr;
  const std::byte* data = nullptr;
  Transposition rows;  // Of the first dimension.
  Transposition cols;
  float (*restore)(float stored) = nullptr;

  size_t bytes(int64_t weights) const { return weights / type->block_weights * type->block_bytes; }
};

using Entries = TensorTable<Entry>::Entries;

int64_t product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// Replaces a tensor by pieces of its rows. A size of 0 takes an equal share of what the others leave.
void split_rows(Entries& entries, const std::string& layer, const std::string& fused,
                std::initializer_list<std::pair<const char*, int64_t>> pieces) {
  for (const char* suffix : {".weight", ".bias"}) {
    const auto found = entries.find(layer + fused + suffix);
    if (found == entries.end()) continue;
    Entry rest = found->second;
    int64_t shared_rows = rest.shape[0];
    int64_t sharers = 0;
    for (const auto& [_, rows] : pieces) rows > 0 ? shared_rows -= rows : ++sharers;
    // One that does not divide is left, and refused as unused.
    if (shared_rows < 1 || shared_rows % sharers != 0 || (rest.shape.size() == 1 && rest.type->unpack)) continue;
    entries.erase(found);
    for (const auto& [name, rows] : pieces) {
      rest.shape[0] = rows > 0 ? rows : shared_rows / sharers;
      entries[layer + name + suffix] = rest;
      if (rest.data != nullptr) rest.data += rest.bytes(product(rest.shape));
    }
  }
}

class Translator {
 public:
  Translator(const Model& model, const Config& config)
      : model_(model),
        config_(config),
        architecture_(model.header().metadata.get<std::string>("general.architecture")),
        body_(architecture_ == "eagle3" || architecture_ == "dflash" ? "" : "model."),
        layers_(config.size("num_hidden_layers")) {}

  Entries translate() const {
    Entries stored;
    for (const auto& [name, tensor] : model_.header().tensors) stored[name] = {tensor.shape, tensor.type, tensor.data};
    stored.erase("rope_freqs.weight");  // It is in the config.
    if (config_.get<std::string>("model_type") == "qwen3_5_mtp") {
      for (const char* copy : {"token_embd.weight", "output_norm.weight", "output.weight"}) stored.erase(copy);
    }
    for (int i = 0; i < layers_ + config_.get<int>("mtp_num_hidden_layers", 0); ++i) {
      split_fused(stored, strformat("blk.{}.", i));
    }
    Entries entries;
    for (auto& [stored_name, entry] : stored) {
      const std::string name = rename(stored_name);
      note_changes(name, entry);
      if (!entry.rows.fits(entry.shape.front()) || !entry.cols.fits(entry.shape.back())) {
        fail("{}: tensor {} has the shape {}, which is not whole heads", model_.name(), printable(stored_name),
             format_shape(entry.shape));
      }
      if (!entries.emplace(name, entry).second) fail("{} has two tensors for {}", model_.name(), printable(name));
    }
    return entries;
  }

 private:
  bool is_qwen3_5() const { return architecture_.starts_with("qwen35"); }

  void split_fused(Entries& stored, const std::string& layer) const {
    if (const auto out = stored.find(layer + "ssm_out.weight"); out != stored.end()) {
      split_rows(stored, layer, "attn_qkv_gate", {{"attn_qkv", 0}, {"attn_gate", out->second.shape.back()}});
      split_rows(stored, layer, "ssm_beta_alpha", {{"ssm_beta", 0}, {"ssm_alpha", 0}});
    } else if (const auto output = stored.find(layer + "attn_output.weight"); output != stored.end()) {
      const int64_t queries = output->second.shape.back() * (is_qwen3_5() ? 2 : 1);  // With their gates.
      split_rows(stored, layer, "attn_qkv", {{"attn_q", queries}, {"attn_k", 0}, {"attn_v", 0}});
    }
  }

  std::optional<std::string> look_up(std::span<const Renaming> table, std::string_view name) const {
    for (const auto& [from, to, architecture] : table) {
      if (architecture_.starts_with(architecture) && (from.ends_with('.') ? name.starts_with(from) : name == from)) {
        return std::string(to).append(name.substr(from.size()));
      }
    }
    return std::nullopt;
  }

  // A name that is not known stays, for the model to refuse.
  std::string rename(const std::string& name) const {
    if (const auto known = look_up(kModelNames, name))
      return known->starts_with('~') ? body_ + known->substr(1) : *known;
    constexpr std::string_view kLayer = "blk.";
    if (!name.starts_with(kLayer)) return name;
    int layer = -1;
    const char* dot = std::from_chars(name.data() + kLayer.size(), name.data() + name.size(), layer).ptr;
    if (layer < 0 || *dot != '.') return name;
    const std::string_view rest = std::string_view(name).substr(dot + 1 - name.data());
    const bool in_mtp = is_qwen3_5() && layer >= layers_;
    if (const auto known = look_up(kMtpNames, rest); known && in_mtp) return *known;
    const auto known = look_up(kLayerNames, rest);
    if (!known) return name;
    return in_mtp ? strformat("mtp.layers.{}.{}", layer - layers_, *known)
                  : strformat("{}layers.{}.{}", body_, layer, *known);
  }

  void note_changes(std::string_view name, Entry& entry) const {
    const auto mentions = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
    // In these, llama.cpp's RoPE turns neighbouring values of a head, where transformers' turns its two halves.
    const bool neighbours = architecture_ == "llama" || architecture_ == "mistral3" || architecture_ == "smollm3" ||
                            architecture_ == "eagle3";
    if (neighbours && (mentions(".q_proj.") || mentions(".k_proj."))) entry.rows = {2, config_.size("head_dim") / 2};
    if (!is_qwen3_5()) return;

    if (mentions("norm") && !mentions("linear_attn.")) entry.restore = [](float weight) { return weight - 1; };
    if (mentions(".A_log")) entry.restore = [](float rate) { return std::log(-rate); };
    // transformers keeps the value heads of one key head together, and the file cycles through the key heads.
    const int64_t key_heads = config_.size("linear_num_key_heads");
    const int64_t sharers = std::max<int64_t>(config_.size("linear_num_value_heads") / key_heads, 1);
    const int64_t value_size = config_.size("linear_value_head_dim");
    if (mentions(".in_proj_qkv.") || mentions(".conv1d.")) {
      entry.rows = {key_heads, sharers, value_size, 2 * key_heads * config_.size("linear_key_head_dim")};
    } else if (mentions(".in_proj_z.")) {
      entry.rows = {key_heads, sharers, value_size};
    } else if (mentions(".in_proj_") || mentions(".A_log") || mentions(".dt_bias")) {
      entry.rows = {key_heads, sharers};
    } else if (mentions(".out_proj.")) {
      entry.cols = {key_heads, sharers, value_size};
    }
  }

  const Model& model_;
  const Config& config_;
  std::string architecture_;
  std::string body_;
  int layers_;
};

// A copy of the view with its columns in transformers' order. A unit is whole groups, so no weight changes.
WeightView restore_columns(const WeightView& source, const Transposition& order) {
  WeightView view = source;
  view.owner = nullptr;
  const int64_t units = view.cols / order.unit;
  for (const auto plane : {&WeightView::values, &WeightView::scales, &WeightView::biases}) {
    if ((source.*plane).data == nullptr) continue;
    const WritableRows to = allocate_plane(view, plane);
    const size_t bytes = to.stride / units;
    for (int row = 0; row < view.rows; ++row) {
      for (int64_t unit = 0; unit < units; ++unit) {
        const std::byte* from = (source.*plane).row(row) + order.in_file(unit * order.unit) / order.unit * bytes;
        std::memcpy(to.row<std::byte>(row) + unit * bytes, from, bytes);
      }
    }
  }
  return view;
}

class ModelWeights final : public Weights {
 public:
  ModelWeights(std::shared_ptr<const Model> model, const Config& config, WeightDetail detail)
      : model_(std::move(model)), detail_(detail), tensors_(Translator(*model_, config).translate(), model_->name()) {}

  bool has(std::string_view tensor) const override { return tensors_.has(tensor); }
  bool has_prefix(std::string_view prefix) const override { return tensors_.has_prefix(prefix); }

  WeightView matrix(const std::string& module, int rows, int cols) override {
    return read(take(tensors_.weight_of(module), {rows, cols}, false), detail_);
  }

  WeightView stack(const std::string& module, int count, int rows, int cols) override {
    return read(take(tensors_.weight_of(module), {count, rows, cols}, false), detail_);
  }

  std::vector<float> floats(const std::string& name, const Shape& shape) override {
    const Entry& stored = take(name, shape, false);
    std::vector<float> values(product(shape), 1.0F);
    if (stored.data == nullptr) return values;
    // A vector's order is one of rows, so it is read as a column.
    Entry entry = stored;
    if (entry.shape.size() == 1 && entry.type->unpack == nullptr) entry.shape.push_back(1);
    const WeightView view = read(entry, WeightDetail::kValues);
    for (int64_t row = 0; row < view.rows; ++row)
      dequantize_row(view, row, std::span(values).subspan(row * view.cols, view.cols));
    if (entry.restore != nullptr) std::ranges::transform(values, values.begin(), entry.restore);
    return values;
  }

  std::vector<int64_t> integers(const std::string& name, int64_t size) override {
    const Entry& entry = take(name, {size}, true);
    std::vector<int64_t> values(size);
    for (int64_t i = 0; i < size && entry.data != nullptr; ++i) {
      values[i] = entry.type->block_bytes == 8 ? load_unaligned<int64_t>(entry.data, i)
                                               : load_unaligned<int32_t>(entry.data, i);
      // The file has each draft token's id in the target, and a drafter expects the difference.
      if (name == "d2t") values[i] = std::max<int64_t>(values[i], -1) - i;
    }
    return values;
  }

  void release_pages() override { model_->release_pages(); }
  void skip(const std::function<bool(std::string_view tensor)>& unused) override { tensors_.skip(unused); }
  void check_all_used() const override { tensors_.check_all_used(); }

 private:
  // The converter drops dimensions of size 1.
  const Entry& take(const std::string& name, const Shape& shape, bool integer) {
    const Entry& entry = tensors_.take(name);
    const bool same = squeezed(entry.shape) == squeezed(shape) && entry.shape.back() == shape.back();
    if (!same) tensors_.take(name, shape);
    if (entry.type->integer != integer)
      fail("{}: tensor {} cannot have the type {}", model_->name(), name, entry.type->name);
    return entry;
  }

  WeightView read(const Entry& entry, WeightDetail detail) const {
    const int64_t cols = entry.shape.back();
    const int64_t rows = product(entry.shape) / cols;
    const bool whole_groups = entry.cols.is_identity() || entry.cols.unit % std::max(entry.type->group_size, 1) == 0;
    if (rows > std::numeric_limits<int>::max() || !entry.rows.fits(rows) || !whole_groups) {
      fail("{}: a tensor of the shape {} is not supported", model_->name(), format_shape(entry.shape));
    }
    WeightView view = describe_matrix(*entry.type, static_cast<int>(rows), static_cast<int>(cols));
    if (detail == WeightDetail::kShapes) return view;
    STRETTO_CHECK(entry.data != nullptr);
    const ByteRows stored{entry.data, entry.bytes(cols)};
    if (entry.type->unpack == nullptr && entry.rows.is_identity()) {
      view.values = stored;
      view.owner = model_;
    } else {
      unpack_matrix(
          *entry.type, [&](int row) { return stored.row(entry.rows.in_file(row)); }, view);
      model_->release_pages();
    }
    return entry.cols.is_identity() ? view : restore_columns(view, entry.cols);
  }

  std::shared_ptr<const Model> model_;
  WeightDetail detail_;
  TensorTable<Entry> tensors_;
};

}  // namespace

std::unique_ptr<Weights> open_weights(std::shared_ptr<const Model> model, const Config& config, WeightDetail detail) {
  return std::make_unique<ModelWeights>(std::move(model), config, detail);
}

}  // namespace stretto::gguf
