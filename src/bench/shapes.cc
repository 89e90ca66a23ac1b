#include "bench/shapes.h"

#include <algorithm>
#include <utility>

#include "base/dequantize.h"
#include "base/error.h"
#include "base/floats.h"
#include "checkpoint/forwarding_weights.h"
#include "checkpoint/random_weights.h"

namespace stretto::bench {
namespace {

constexpr std::string_view kNemotron = R"("model_type": "nemotron_labs_diffusion", "vocab_size": 131072,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "rope_parameters": {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 16384,
                        "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1})";

constexpr std::string_view kQwen3 = R"("model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8,
    "head_dim": 128, "max_position_embeddings": 40960, "rope_theta": 1000000)";

constexpr std::string_view kQwen35 = R"("vocab_size": 248320, "head_dim": 256, "linear_num_key_heads": 16,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25})";

constexpr std::string_view kGemma = R"("vocab_size": 262144, "tie_word_embeddings": true,
    "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2, "sliding_window": 1024,
    "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704, "max_position_embeddings": 262144,
    "rope_parameters": {"sliding_attention": {"rope_type": "default"},
                        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}})";

// The family's defaults are the sizes of LLaDA2.0-mini.
constexpr std::string_view kLlada2 = R"("model_type": "llada2_moe")";

// The drafters of Qwen3-8B, each with the block that it is published with.
constexpr int kDraftLayers = 5;
constexpr std::string_view kDflash = R"(, "dflash_config": {"mask_token_id": 151669})";
constexpr std::string_view kDflash2 = R"(, "dflash_config": {"mask_token_id": 151669, "block_size": 8,
    "conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16})";
constexpr std::string_view kDspark = R"(, "dflash_config": {"mask_token_id": 151669, "block_size": 7,
    "markov_rank": 256, "enable_confidence_head": true, "confidence_head_with_markov": true})";

struct Shape {
  std::string_view name;
  std::string_view family;  // Keys of config.json, as is `own`.
  int layers = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  std::string_view own;
  std::string_view drafter;  // Its keys, if there is one. It has the same widths, and kDraftLayers layers.
};

constexpr Shape kShapes[] = {
    {"nemotron-3b", kNemotron, 26, 3072, 9216, R"("rope_theta": 1e6)"},
    {"nemotron-8b", kNemotron, 34, 4096, 14336, R"("rope_theta": 1e6)"},
    {"nemotron-14b", kNemotron, 40, 5120, 16384, R"("rope_theta": 1e9)"},
    {"diffusion-gemma", kGemma, 30, 2816, 2112, R"("model_type": "diffusion_gemma", "canvas_length": 256)"},
    {"gemma4-26b", kGemma, 30, 2816, 2112,
     R"("model_type": "gemma4_text", "enable_moe_block": true, "attention_k_eq_v": true, "final_logit_softcapping": 30)"},
    {"llada2-mini", kLlada2, 20, 2048, 5120, R"("num_experts": 256, "num_experts_per_tok": 8)"},
    {"qwen3-0.6b", kQwen3, 28, 1024, 3072, R"("num_attention_heads": 16, "tie_word_embeddings": true)"},
    {"qwen3-8b", kQwen3, 36, 4096, 12288, R"("num_attention_heads": 32)", kDflash},
    {"qwen3-8b-dflash2", kQwen3, 36, 4096, 12288, R"("num_attention_heads": 32)", kDflash2},
    {"qwen3-8b-dspark", kQwen3, 36, 4096, 12288, R"("num_attention_heads": 32)", kDspark},
    {"qwen3.5-27b", kQwen35, 64, 5120, 17408,
     R"("model_type": "qwen3_5_text", "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48)"},
    {"qwen3.5-35b-a3b", kQwen35, 40, 2048, 512,
     R"("model_type": "qwen3_5_moe_text", "num_attention_heads": 16, "num_key_value_heads": 2,
        "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512)"},
};

const Shape& find_shape(std::string_view name) {
  std::vector<std::string> names;
  for (const Shape& shape : kShapes) {
    if (shape.name == name) return shape;
    names.emplace_back(shape.name);
  }
  reject("unknown shape '{}'; expected one of {}", name, join(names, ", "));
}

Config make_config(const Shape& shape, int layers, std::string_view more_keys = "") {
  return Config::parse(
      strformat(R"({{{}, {}, "num_hidden_layers": {}, "hidden_size": {}, "intermediate_size": {}{}}})", shape.family,
                shape.own, layers, shape.hidden_size, shape.intermediate_size, more_keys),
      std::string(shape.name));
}

// Formats that checkpoints are published in, but that no model is converted to. Both have groups of kGroupSize.
enum class Published : uint8_t { kNo, kBlockFp8, kAwq };
constexpr int kGroupSize = 128;

std::pair<WeightFormat, Published> parse_format(std::string_view name) {
  if (name == "block-fp8") return {WeightFormat::kFp8, Published::kBlockFp8};
  if (name == "awq") return {WeightFormat::kAffine4, Published::kAwq};
  return {parse_quantization(name).value_or(WeightFormat::kBf16), Published::kNo};
}

// Gives random codes the F32 scales and biases that the reader of a published format makes. All rows share them.
WeightView regroup(WeightView view, Published published) {
  if (published == Published::kNo || !is_quantized(view.format) || view.cols % kGroupSize != 0) return view;
  const int groups = view.cols / kGroupSize;
  const float usual_scale = load_float(view.scale_type, view.scales.data, 0);
  const auto planes = std::make_shared<std::pair<std::vector<float>, std::shared_ptr<const void>>>(
      std::vector<float>(2 * groups), view.owner);
  std::vector<float>& values = planes->first;
  for (int group = 0; group < groups; ++group) {
    const float scale = usual_scale * (1 + 0.01F * static_cast<float>(group % 7));
    values[group] = published == Published::kAwq ? from_f16(to_f16(scale)) : scale;
    values[groups + group] = -values[group] * static_cast<float>(7 + group % 2);
  }
  view.group_size = kGroupSize;
  view.scale_type = FloatType::kF32;
  view.scales = {reinterpret_cast<const std::byte*>(values.data())};
  view.biases = {reinterpret_cast<const std::byte*>(values.data() + groups)};
  view.owner = planes;
  return view;
}

// Random weights in one format, with the exceptions that make a shape run like a published checkpoint.
class ShapeWeights final : public ForwardingWeights {
 public:
  // With `bf16_embedding` the token embedding is BF16 whatever the format. If `experts` is not 0, the later experts get
  // router rows of zeros. Their logits are 0, which about half of the others' exceed.
  ShapeWeights(WeightFormat format, Published published, bool bf16_embedding, int experts)
      : ForwardingWeights(make_random_weights(format, 0)),
        published_(published),
        bf16_embedding_(bf16_embedding),
        experts_(experts) {}

  WeightView matrix(const std::string& module, int rows, int cols) override {
    if (bf16_embedding_ && module.ends_with("embed_tokens")) return bf16_->matrix(module, rows, cols);
    const bool is_router = module.ends_with("router.proj") || module.ends_with("mlp.gate");
    if (!is_router || experts_ == 0) return ForwardingWeights::matrix(module, rows, cols);
    const WeightView full = bf16_->matrix(module, rows, cols);
    const size_t stride = cols * sizeof(uint16_t);
    const auto values = std::make_shared<std::vector<std::byte>>(rows * stride);
    for (int row = 0; row < experts_; ++row) std::copy_n(full.values.row(row), stride, values->data() + row * stride);
    return {.rows = rows, .cols = cols, .values = {values->data(), stride}, .owner = values};
  }

 private:
  WeightView convert(const std::string& /*module*/, WeightView view) override { return regroup(view, published_); }

  std::unique_ptr<Weights> bf16_ = make_random_weights(WeightFormat::kBf16, 0);
  Published published_;
  bool bf16_embedding_;
  int experts_;
};

void check_expert_limit(const Config& config, int experts) {
  const int all = config.get<int>("num_experts", 0);
  if (all == 0) reject("{} has no experts to limit", config.name());
  // With fewer, too few logits would be above the zeros.
  const int least = 4 * config.size(config.has("top_k_experts") ? "top_k_experts" : "num_experts_per_tok");
  if (experts < least || experts > all) reject("experts is {}; expected {} to {}", experts, least, all);
}

}  // namespace

LoadedModel load_shape(std::unique_ptr<Backend> backend, const BenchOptions& options, bool with_drafter) {
  const Shape& shape = find_shape(options.shape);
  if (options.layers > shape.layers) reject("layers is {}, but {} has {}", options.layers, shape.name, shape.layers);
  const int layers = options.layers > 0 ? options.layers : shape.layers;
  const auto [format, published] = parse_format(options.engine.quantize);
  const Config config = make_config(shape, layers);
  if (options.experts > 0) check_expert_limit(config, options.experts);
  // Published FP8 checkpoints keep an embedding that is also the head in BF16.
  const bool bf16_embedding = format == WeightFormat::kFp8 && config.get<bool>("tie_word_embeddings", false);
  ModelSource target{config, std::make_unique<ShapeWeights>(format, published, bf16_embedding, options.experts)};

  std::optional<ModelSource> drafter;
  if (with_drafter && !shape.drafter.empty()) {
    // A shape that is cut down keeps the drafter's share of the layers.
    const int draft_layers = std::max(1, kDraftLayers * layers / shape.layers);
    drafter = {make_config(shape, draft_layers, shape.drafter), make_random_weights(format, 1)};
  }

  LoadedModel sizes = measure_model(std::move(backend), target.config, format);
  if (const size_t available = sizes.backend->available_bytes(); sizes.totals.bytes > available) {
    fail("too little memory: the weights need {}, and {} has {} free; quantize them or take fewer layers",
         format_bytes(sizes.totals.bytes), sizes.backend->properties().description, format_bytes(available));
  }
  sizes.target = nullptr;
  return load_model(std::move(sizes.backend), target, drafter ? &*drafter : nullptr,
                    {options.engine.max_context, options.engine.cache_bytes});
}

}  // namespace stretto::bench
