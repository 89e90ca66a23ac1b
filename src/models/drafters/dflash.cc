// DFlash: the target's features become keys and values in every layer, and one pass fills a block of masks. DFlash 2
// adds a convolution around each half of a layer. It and DSpark also have a head of their own (path_head.h).

#include <array>
#include <optional>

#include "base/error.h"
#include "models/drafters/dflash_config.h"
#include "models/drafters/draft_parts.h"
#include "models/drafters/drafters.h"
#include "models/drafters/path_head.h"

namespace stretto {
namespace {

// Half of a layer, x += f(norm(x)), where f is attention or the MLP. In DFlash 2 it is x += after(f(before(norm(x)))),
// with two convolutions along the block. Both kernels have a part that is projected from norm(x).
class Sublayer {
 public:
  Sublayer(Loader& loader, const std::string& norm, const std::string& convolution, const DflashConfig& config)
      : epsilon_(config.layer.epsilon), taps_(config.conv_taps), norm_(loader.norm(norm, config.layer.hidden_size)) {
    if (taps_ == 0) return;
    const int width = config.layer.hidden_size;
    base_ = loader.floats(loader.weights.floats(convolution + "base_kernel", {2, taps_, width}), 2 * taps_);
    projection_ = loader.matrix(convolution + "kernel_projection", 2 * taps_ * width / config.conv_group_size, width);
  }

  // Writes f's input to the operand `u`. Then `f(out, accumulate)` runs, and leaves its result in `out` or adds it.
  template <class Function>
  void forward(Pass& pass, DeviceSpan<const int32_t> slots, const Rows& x, const Rows& u, Function f) const {
    if (taps_ == 0) {
      pass.backend.norm({.x = x, .weight = norm_, .epsilon = epsilon_, .out = u});
      f(x, /*accumulate=*/true);
      return;
    }
    const Rows normed = normed_operand(pass, x, norm_, epsilon_);
    const Rows dynamic = project(pass, normed, *projection_);
    const int half = dynamic.width / 2;
    const Rows branch = pass.scratch.f32(x.count, x.width);
    pass.backend.convolve_block({normed, slots, base_.rows.slice(0, taps_), dynamic.columns(0, half), u});
    f(branch, /*accumulate=*/false);
    pass.backend.convolve_block(
        {branch, slots, base_.rows.slice(taps_, taps_), dynamic.columns(half, half), x, /*accumulate=*/true});
  }

 private:
  float epsilon_;
  int taps_;
  DeviceFloats norm_;
  DeviceFloats base_;  // [2 * taps, hidden size]: before, then after.
  std::unique_ptr<Matrix> projection_;
};

struct DflashLayer {
  DflashLayer(Loader& loader, const std::string& prefix, const DflashConfig& config, size_t layer_offset)
      : around_attention(loader, prefix + "input_layernorm", prefix + "attention_conv.", config),
        attention(loader, prefix + "self_attn.", config.layer.shape, layer_offset, config.layer.attention),
        around_mlp(loader, prefix + "post_attention_layernorm", prefix + "mlp_conv.", config),
        mlp(loader, prefix + "mlp.", config.layer.hidden_size, config.layer.intermediate_size, config.layer.activation,
            config.layer.mlp_bias) {}

  Sublayer around_attention;
  SelfAttention attention;
  Sublayer around_mlp;
  Mlp mlp;
};

DraftKind kind_of(const DflashConfig& config) {
  if (config.selector_rank > 0) return DraftKind::kDflash2;
  return config.markov_rank > 0 || config.confidence_head ? DraftKind::kDspark : DraftKind::kDflash;
}

class Dflash final : public DraftModel {
 public:
  Dflash(Loader& loader, const Config& keys, Target& target)
      : config_(DflashConfig::read(keys, loader.weights, target.traits())),
        width_(config_.layer.hidden_size),
        vocabulary_(loader, config_.prefix, keys, width_, target, loader.weights.has_prefix("lm_head.")) {
    traits_ = {.kind = kind_of(config_),
               .style = DraftStyle::kBlock,
               .feature_width = tap_layers(target, keys, config_.target_layers, config_.target_layer_shift),
               .block_size = config_.block_size,
               .max_block_size = config_.block_size,
               .mask_token = config_.mask_token,
               .predicts_next = config_.predicts_next,
               .adaptive = AdaptiveRule::kStepping,
               .noise_weight = 0.5F,
               .gives_trees = true,
               .confidence_head = config_.confidence_head};

    const std::string& prefix = config_.prefix;
    fc_ = loader.matrix(prefix + "fc", width_, traits_.feature_width);
    hidden_norm_ = loader.norm(prefix + "hidden_norm", width_);
    for (int i = 0; i < config_.layer.layers; ++i) {
      std::optional<AttentionKind>& kind = kinds_[config_.full[i]];
      KvRule rule = config_.full[i] ? config_.full_rule : config_.sliding_rule;
      rule.group = static_cast<int>(cache_layout_.groups.size());
      if (!kind) kind = drafter_attention_kind(loader, keys, config_.layer, rule);
      layers_.emplace_back(loader, strformat("{}layers.{}.", prefix, i), config_,
                           kind->add_layer(loader.backend, cache_layout_));
    }
    norm_ = loader.norm(prefix + "norm", width_);
    if (traits_.kind != DraftKind::kDflash) {
      path_head_.emplace(loader, keys, config_, target.traits().vocab_size, vocabulary_.head().head->outputs());
    }
  }

  // Context rows only write keys and values. They share each layer's matmul with the block, which sees them at once.
  void forward(Pass& pass) override {
    const RowRange block = pass.range(Variant::kBase);
    const RowRange context = pass.range(Variant::kContext);
    std::array<Attention, 2> block_attention;
    std::array<Attention, 2> context_attention;
    for (const bool full : {false, true}) {
      if (!kinds_[full]) continue;
      block_attention[full] = kinds_[full]->prepare(pass, block);
      context_attention[full] = kinds_[full]->prepare(pass, context);
    }
    DeviceSpan<const int32_t> slots;
    if (config_.conv_taps > 0 && block.count > 0) {
      slots = pass.upload_each<int32_t>(block, [](const Row& row) { return row.position - row.block_begin; });
    }

    const Rows u = pass.scratch.operand(pass.size(), width_);
    const Rows features = pass.scratch.operand(context.count, traits_.feature_width);
    pass.backend.gather(pass.inputs(context), features);
    pass.backend.norm({.x = project(pass, features, *fc_),
                       .weight = hidden_norm_,
                       .epsilon = config_.layer.epsilon,
                       .out = context.of(u)});

    const Rows x = embed(pass, block, vocabulary_.embedding(), config_.embedding_scale);
    for (int i = 0; i < std::ssize(layers_); ++i) {
      const Scratch::Scope scope(pass.scratch);
      const DflashLayer& layer = layers_[i];
      const auto of_layer = [&](const std::array<Attention, 2>& shared) {
        Attention op = shared[config_.full[i]];
        if (!config_.rotates[i]) op.rotation = {};
        return op;
      };
      layer.around_attention.forward(pass, slots, x, block.of(u), [&](const Rows& out, bool accumulate) {
        const Rows qkv = layer.attention.project_qkv(pass, u);
        layer.attention.store_kv(pass, of_layer(context_attention), context.of(qkv));
        if (block.count == 0) return;
        const Rows attended = layer.attention.attend(pass, of_layer(block_attention), block.of(qkv));
        if (config_.value_scale != 1)
          pass.backend.combine({.a = attended, .a_scale = config_.value_scale, .out = attended});
        layer.attention.o_proj().forward(pass, attended, out, accumulate);
      });
      if (block.count == 0) continue;
      const Rows input = pass.scratch.operand(block.count, width_);
      layer.around_mlp.forward(pass, slots, x, input, [&](const Rows& out, bool accumulate) {
        layer.mlp.forward(pass, input, out, accumulate);
      });
    }
    if (pass.wants_scores()) score(pass, block, x);
  }

 private:
  void score(Pass& pass, RowRange block, const Rows& x) {
    const float epsilon = config_.layer.epsilon;
    Scoring head = vocabulary_.head();
    head.soft_cap = config_.soft_cap;
    if (path_head_) {
      pass.backend.norm({.x = x, .weight = norm_, .epsilon = epsilon, .out = x});
      path_head_->score(pass, block, x, head);
      return;
    }
    const Rows scored = pass.scored_rows(x);
    head.hidden = pass.scratch.operand(scored.count, width_);
    pass.backend.norm(
        {.x = scored, .weight = norm_, .epsilon = epsilon, .out = head.hidden, .scale = config_.logit_scale});
    pass.score(head);
  }

  DflashConfig config_;
  int width_;
  DraftVocabulary vocabulary_;
  std::unique_ptr<Matrix> fc_;
  DeviceFloats hidden_norm_;
  std::array<std::optional<AttentionKind>, 2> kinds_;  // Sliding, full.
  std::vector<DflashLayer> layers_;
  DeviceFloats norm_;
  std::optional<PathHead> path_head_;
};

}  // namespace

std::unique_ptr<DraftModel> load_dflash(Loader& loader, const Config& config, Target& target) {
  return std::make_unique<Dflash>(loader, config, target);
}

}  // namespace stretto
