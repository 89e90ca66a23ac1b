// Each model against activations that transformers and mlx-vlm computed in F32 from the small checkpoints.

#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>

#include "backend/harness.h"
#include "base/error.h"
#include "checkpoint/formats/tensor_files.h"
#include "checkpoint/formats/weight_files.h"
#include "models/drafters/registry.h"
#include "models/layers/rope.h"
#include "models/layers/vision_tower.h"
#include "models/registry.h"
#include "runtime/runner.h"

namespace stretto {
namespace {

constexpr size_t kPoolBytes = size_t{256} << 20;
constexpr float kBeliefTemperature = 0.8F;
constexpr ScoreRequest kBestTokens{.alternatives = kMaxAlternatives};

// Bounds on the median row's error and on the worst one's. In BF16 a row may swap two nearly tied experts, and then
// moves much further than rounding alone takes it.
struct Bounds {
  double median;
  double worst;
};
constexpr Bounds kStateBounds[] = {{2e-5, 2e-4}, {0.02, 0.5}};  // Relative to the row's length. F32, BF16.
constexpr Bounds kLogitBounds[] = {{2e-4, 2e-3}, {0.15, 3}};    // Root mean square, in nats.

class Stored {
 public:
  explicit Stored(const std::string& name)
      : files_(TensorFiles::open("tests/data/activations/" + name + ".safetensors")) {}

  bool has(const std::string& name) const { return files_.tensors.contains(name); }

  template <class T = float>
  Table<T> table(const std::string& name) const {
    const Tensor& tensor = files_.tensors.at(name);
    const auto cols = static_cast<int>(tensor.shape.back());
    Table<T> table(static_cast<int>(tensor.bytes.size() / sizeof(T)) / cols, cols);
    std::ranges::copy(tensor.bytes, reinterpret_cast<std::byte*>(table.values.data()));
    return table;
  }
  std::vector<Token> tokens(const std::string& name) const { return table<Token>(name).values; }

 private:
  TensorFiles files_;
};

class ActivationsTest : public BackendTest {
 protected:
  template <class Load>
  auto load(const std::string& name, Load function) {
    const std::filesystem::path folder = "tests/data/models/" + name;
    const Config config = Config::load(folder / "config.json");
    const std::unique_ptr<Weights> weights = open_weights(folder, config);
    Loader loader(backend(), *weights, totals_);
    return function(loader, config, folder);
  }

  void open_target(const std::string& name) {
    target_ = load(name, load_target);
    pool_ = std::make_unique<CachePool>(backend(), kPoolBytes);
    runner_ = std::make_unique<Runner>(backend());
    cache_ = std::make_unique<SequenceCache>(target_->cache_layout(), *pool_);
    std::vector<int> taps(layers() + 1);
    std::iota(taps.begin(), taps.end(), 0);
    target_->tap(taps);
  }

  int layers() const { return target_->traits().layers; }
  int width() const { return target_->traits().hidden_size; }
  static float* address(const Rows& rows, int row) { return reinterpret_cast<float*>(rows.slice(row, 1).data); }

  std::span<const Score> run() {
    plan_.reserve_slots();
    const Plan* plan = &plan_;
    runner_->submit({&plan, 1});
    runner_->wait();
    plan_.clear();
    return runner_->scores(0);
  }

  void expect_within(std::vector<double> errors, const Bounds (&bounds)[2], const std::string& name) {
    ASSERT_TRUE(std::ranges::none_of(errors, [](double error) { return std::isnan(error); })) << name;
    std::ranges::sort(errors);
    EXPECT_LE(errors[(errors.size() - 1) / 2], bounds[on_gpu()].median) << name;
    EXPECT_LE(errors.back(), bounds[on_gpu()].worst) << name;
  }

  // Compares the columns of `actual` from `first` on, times `scale`.
  void expect_states(const Floats& actual, const Stored& stored, const std::string& name, int first = 0,
                     float scale = 1) {
    const Floats expected = stored.table(name);
    ASSERT_EQ(actual.rows, expected.rows) << name;
    std::vector<double> errors;
    for (int row = 0; row < expected.rows; ++row) {
      double error = 0;
      double length = 0;
      for (int col = 0; col < expected.cols; ++col) {
        error += std::pow(scale * actual(row, first + col) - expected(row, col), 2);
        length += std::pow(expected(row, col), 2);
      }
      errors.push_back(std::sqrt(error / length));
    }
    expect_within(errors, kStateBounds, name);
  }

  // Logits never leave the device, so this compares how far each of the best tokens lies behind the first, both with
  // the same token's logit and with the logit of the same rank. A reduced head has only the ranks.
  void expect_logits(std::span<const Score> scores, const Stored& stored, const std::string& name) {
    const Floats expected = stored.table(name);
    const bool has_ids = expected.cols == target_->traits().vocab_size;
    std::vector<double> errors;
    for (int row = 0; row < expected.rows; ++row) {
      const Alternative* best = scores.last(expected.rows)[row].alternatives;
      std::vector<float> ranked = expected.slice(row, 1).values;
      std::sort(ranked.rbegin(), ranked.rend());
      double error = 0;
      for (int rank = 0; rank < kMaxAlternatives; ++rank) {
        const double logit = ranked[0] + best[rank].logprob - best[0].logprob;
        const double by_id = has_ids ? std::abs(logit - expected(row, best[rank].token)) : 0;
        error += std::pow(std::max(std::abs(logit - ranked[rank]), by_id), 2);
      }
      errors.push_back(std::sqrt(error / kMaxAlternatives));
    }
    expect_within(errors, kLogitBounds, name);
  }

  // Runs one of a diffusion model's stored passes: a block that is then forgotten, or causal rows that are committed.
  // Returns the rows' soft embeddings, if it is DiffusionGemma's decoder.
  Rows check_pass(const Stored& stored, const std::string& name, Variant variant, bool block, const Rows& inputs = {}) {
    const std::vector<Token> tokens = stored.tokens(name + ".input_ids");
    const int count = static_cast<int>(tokens.size());
    const Segment segment{target_.get(), cache_.get(), variant};
    const std::span<Row> rows = block ? plan_.add_block(segment, cache_->length(), tokens)
                                      : plan_.add_causal(segment, cache_->length(), tokens);
    const Rows features = make_rows(count, (layers() + 1) * width());
    const Rows soft = make_rows(count, width());
    for (int i = 0; i < count; ++i) {
      rows[i].features = address(features, i);
      if (inputs) rows[i].input = address(inputs, i);
      ScoreRequest request = kBestTokens;
      if (variant == Variant::kDecoder) {
        request.belief_temperature = kBeliefTemperature;
        request.soft_embedding = address(soft, i);
      }
      plan_.score(rows[i], request);
    }
    const std::span<const Score> scores = run();
    if (!block) cache_->commit(count);

    if (stored.has(name + ".logits")) expect_logits(scores, stored, name + ".logits");
    const Floats states = read(features);
    for (int i = 0; i < layers() && stored.has(name + ".layer.0"); ++i) {
      expect_states(states, stored, strformat("{}.layer.{}", name, i), (i + 1) * width());
    }
    return soft;
  }

  // Prefills the stored prompt, and returns the features and the final hidden states.
  std::pair<Rows, Rows> prefill(const Stored& stored, int feature_width) {
    const std::vector<Token> tokens = stored.tokens("input_ids");
    const int count = static_cast<int>(tokens.size());
    const Rows features = make_rows(count, feature_width);
    const Rows hidden = make_rows(count, width());
    for (Row& row : plan_.add_causal({target_.get(), cache_.get()}, 0, tokens)) {
      row.features = address(features, row.position);
      row.hidden = address(hidden, row.position);
      plan_.score(row, kBestTokens);
    }
    run();
    cache_->commit(count);
    return {features, hidden};
  }

  void check_target(const std::string& name) {
    open_target(name);
    const Stored stored(name);
    const auto [features, hidden] = prefill(stored, (layers() + 1) * width());
    expect_logits(runner_->scores(0), stored, "last_logits");
    expect_states(read(hidden), stored, "final_norm");
    const Floats states = read(features);
    expect_states(states, stored, "embeddings");
    for (int i = 0; i < layers(); ++i)
      expect_states(states, stored, strformat("layer.{}.output", i), (i + 1) * width());
  }

  // The first round. Steps read the stored drafts, so that a near-tie cannot lead them elsewhere.
  void check_drafter(const std::string& target, const std::string& name, bool is_own = false) {
    open_target(target);
    target_->tap({});
    const auto drafter = load(is_own ? target : name, [&](Loader& loader, const Config& config, const auto&) {
      return is_own ? load_own_drafter(loader, config, *target_) : load_drafter(loader, config, *target_);
    });
    const DrafterTraits& traits = drafter->traits();
    const Stored stored(name);
    const auto [tapped, hidden] = prefill(stored, traits.feature_width);
    const Rows features = traits.takes_final_hidden ? hidden : tapped;
    const int length = features.count;
    const bool borrows = traits.style == DraftStyle::kSharedKv;
    expect_states(read(borrows ? features.slice(length - 1, 1) : features), stored, "features");

    std::vector<Token> tokens = stored.tokens("input_ids");
    tokens.push_back(stored.tokens("bonus_token")[0]);
    const std::vector<Token> drafts = stored.tokens("drafts");
    SequenceCache own(drafter->cache_layout(), *pool_);
    const Rows state = make_rows(1, width());
    if (!borrows) {
      for (Row& row : plan_.add_causal({drafter.get(), &own, Variant::kContext}, 0, std::span(tokens).subspan(1))) {
        row.input = address(features, row.position);
        if (traits.style == DraftStyle::kBlock || row.position < length - 1) continue;
        row.hidden = address(state, 0);
        plan_.score(row, kBestTokens);
      }
    }
    if (traits.style == DraftStyle::kBlock) {
      std::vector<Token> block(drafts.size() + 1, traits.mask_token);
      block[0] = tokens.back();
      for (Row& row : plan_.add_block({drafter.get(), &own}, length, block)) plan_.score(row, kBestTokens);
    } else {
      for (int i = borrows ? 0 : 1; i < std::ssize(drafts); ++i) {
        const Segment segment{.model = drafter.get(), .cache = borrows ? cache_.get() : &own, .pass_index = i};
        Row& row =
            plan_.add_causal(segment, length - 1 + (borrows ? 0 : i), {i > 0 ? &drafts[i - 1] : &tokens.back(), 1})[0];
        if (borrows) row.slot = -1;
        row.input = i > 0 ? address(state, 0) : address(features, length - 1);
        row.hidden = address(state, 0);
        plan_.score(row, kBestTokens);
      }
    }
    const std::span<const Score> scores = run();
    expect_logits(scores, stored, "logits");
    EXPECT_EQ(scores.last(drafts.size())[0].token, drafts[0]);
  }

  // Prefills two prompts in one pass, of which only three rows have outputs, and then takes one more token of each.
  // Returns the outputs, and how many rows were left at the end of the prefill.
  std::pair<Floats, int> prefill_sparsely(const std::string& name, bool keeps_all_rows) {
    struct Observed : Model {
      void forward(Pass& pass) override {
        target->forward(pass);
        rows_left = pass.size();
      }
      Target* target = nullptr;
      int rows_left = 0;
    } model;
    cache_ = nullptr;
    open_target(name);
    target_->tap({});
    model.target = target_.get();
    if (keeps_all_rows) runner_->keep_all_rows();

    std::vector<Token> tokens(160);
    std::iota(tokens.begin(), tokens.end(), 200);
    SequenceCache other(target_->cache_layout(), *pool_);
    const Rows hidden = make_rows(1, width());
    plan_.add_causal({&model, &other}, 0, std::span(tokens).last(96));
    const std::span<Row> rows = plan_.add_causal({&model, cache_.get()}, 0, tokens);
    plan_.score(rows[3], kBestTokens);
    rows[70].hidden = address(hidden, 0);
    plan_.score(rows.back(), kBestTokens);
    std::vector<Score> scores;
    std::ranges::copy(run(), std::back_inserter(scores));
    const int rows_left = model.rows_left;

    other.commit(96);
    cache_->commit(160);
    for (SequenceCache* cache : {&other, cache_.get()}) {
      plan_.score(plan_.add_causal({&model, cache}, cache->length(), std::span(tokens).first(1))[0], kBestTokens);
    }
    std::ranges::copy(run(), std::back_inserter(scores));
    Floats outputs = read(hidden);
    for (const Score& score : scores) {
      for (const Alternative& best : score.alternatives) outputs.values.push_back(best.logprob);
    }
    outputs.cols = static_cast<int>(outputs.values.size());
    return {outputs, rows_left};
  }

  WeightTotals totals_;
  std::unique_ptr<Target> target_;
  std::unique_ptr<CachePool> pool_;
  std::unique_ptr<SequenceCache> cache_;
  std::unique_ptr<Runner> runner_;
  Plan plan_;
};
STRETTO_ON_EVERY_BACKEND(ActivationsTest);

TEST_P(ActivationsTest, Qwen3) { check_target("qwen3"); }
TEST_P(ActivationsTest, Qwen35) { check_target("qwen3.5"); }
TEST_P(ActivationsTest, Gemma4) { check_target("gemma4"); }
TEST_P(ActivationsTest, Qwen3Dflash) { check_drafter("qwen3", "qwen3-dflash"); }
TEST_P(ActivationsTest, Gemma4Dflash) { check_drafter("gemma4", "gemma4-dflash"); }
TEST_P(ActivationsTest, Eagle3) { check_drafter("qwen3", "qwen3-eagle3"); }
TEST_P(ActivationsTest, Gemma4Assistant) { check_drafter("gemma4", "gemma4-assistant"); }
TEST_P(ActivationsTest, Qwen35Head) { check_drafter("qwen3.5", "qwen3.5-mtp", /*is_own=*/true); }

TEST_P(ActivationsTest, DroppingRowsWithoutOutputsChangesNoBit) {
  for (const char* name : {"qwen3", "qwen3.5", "gemma4", "nemotron", "diffusion-gemma"}) {
    const auto [expected, all_rows] = prefill_sparsely(name, /*keeps_all_rows=*/true);
    const auto [outputs, rows_left] = prefill_sparsely(name, /*keeps_all_rows=*/false);
    EXPECT_EQ(all_rows, 256) << name;
    EXPECT_EQ(rows_left, 3) << name;
    EXPECT_TRUE(same_bits(outputs, expected)) << name;
  }
}

TEST_P(ActivationsTest, Nemotron) {
  open_target("nemotron");
  const Stored stored("nemotron");
  check_pass(stored, "prefill", Variant::kBase, /*block=*/false);
  check_pass(stored, "denoise", Variant::kBase, /*block=*/true);
  check_pass(stored, "draft", Variant::kDraft, /*block=*/true);
  check_pass(stored, "verify", Variant::kBase, /*block=*/false);
}

TEST_P(ActivationsTest, DiffusionGemma) {
  open_target("diffusion-gemma");
  const Stored stored("diffusion-gemma");
  check_pass(stored, "prefill", Variant::kBase, /*block=*/false);
  const Rows soft = check_pass(stored, "denoise_first", Variant::kDecoder, /*block=*/true);
  expect_states(read(soft), stored, "denoise_second.self_conditioning", 0, target_->traits().embedding_scale);
  check_pass(stored, "denoise_second", Variant::kDecoder, /*block=*/true, soft);
  check_pass(stored, "commit", Variant::kBase, /*block=*/false);
  check_pass(stored, "denoise_after_commit", Variant::kDecoder, /*block=*/true);
}

TEST_P(ActivationsTest, DiffusionGemmaWithAnImage) {
  open_target("diffusion-gemma");
  const Stored stored("diffusion-gemma-vision");
  const VisionTraits& vision = target_->vision()->traits();
  std::ifstream file("tests/data/activations/diffusion-gemma-vision.png", std::ios::binary);
  const std::vector<char> png(std::istreambuf_iterator<char>(file), {});
  const Image image = decode_image(std::as_bytes(std::span(png)));
  const ImageSize size = fit_to_budget(image.width, image.height, vision.max_cells, vision.cell_pixels);
  ASSERT_EQ(stored.table<int>("resized.size").values, (std::vector{size.height, size.width}));

  const std::vector<Token> tokens = stored.tokens("prefill.input_ids");
  const auto begin = static_cast<int>(std::ranges::find(tokens, vision.placeholder) - tokens.begin());
  const HiddenRows cells(*pool_, static_cast<int>(std::ranges::count(tokens, vision.placeholder)), width());
  const Image resized = resize_bicubic(image, size.width, size.height);
  for (VisionTower::Encoding encoding(*target_->vision(), backend(), resized, cells); !encoding.done();)
    encoding.run(1);
  const auto stride = static_cast<int>(cells.row(1) - cells.row(0));
  expect_states(read({reinterpret_cast<std::byte*>(cells.row(0)), cells.count(), width(), stride}), stored,
                "tower.projected");

  ASSERT_TRUE(vision.bidirectional);
  for (Row& row : plan_.add_causal({target_.get(), cache_.get()}, 0, tokens).subspan(begin, cells.count())) {
    row.input = cells.row(row.position - begin);
    row.block_begin = begin;
    row.block_end = begin + cells.count();
  }
  run();
  cache_->commit(static_cast<int>(tokens.size()));
  check_pass(stored, "denoise_first", Variant::kDecoder, /*block=*/true);
}

RopeSettings rope_of(const std::string& json) {
  const Config config = Config::parse(json, "config.json");
  return read_rope(config, rope_parameters(config), 128, 1e4);
}

TEST(RopeTest, NemotronsYarn) {
  const std::pair<std::string, std::vector<double>> cases[] = {{"1e6", {0.8058422, 6.907023e-4, 7.755861e-8}},
                                                               {"1e9", {0.7233942, 3.776852e-6, 8.639826e-11}}};
  for (const auto& [theta, expected] : cases) {
    const RopeSettings rope = rope_of(R"({"rope_theta": 5, "rope_parameters": {"rope_type": "yarn", "factor": 16,
        "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
        "rope_theta": )" + theta + "}}");
    EXPECT_NEAR(rope.frequencies[1] / expected[0], 1, 1e-6);
    EXPECT_NEAR(rope.frequencies[30] / expected[1], 1, 1e-6);
    EXPECT_NEAR(rope.frequencies[63] / expected[2], 1, 1e-6);
    EXPECT_EQ(rope.magnitude, 1);
    EXPECT_EQ(rope.query_scale_beta, 0.1F);
    EXPECT_EQ(rope.query_scale_period, 16384);
  }
}

TEST(RopeTest, YarnScalesItsRotationByDefault) {
  EXPECT_NEAR(rope_of(R"({"rope_scaling": {"type": "yarn", "factor": 16}})").magnitude, 1.277, 5e-4);
}

TEST(RopeTest, Llama3) {
  const RopeSettings rope = rope_of(R"({"rope_theta": 500000, "rope_scaling": {"rope_type": "llama3", "factor": 32,
      "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}})");
  ASSERT_EQ(rope.frequencies.size(), 64U);
  for (int j = 0; j < 64; ++j) {
    const double plain = std::pow(5e5, -j / 64.0);
    const double kept = std::clamp((8192 * plain / (2 * std::acos(-1.0)) - 1) / 3, 0.0, 1.0);
    EXPECT_NEAR(rope.frequencies[j] / (plain * (kept + (1 - kept) / 32)), 1, 1e-6) << j;
  }
}

}  // namespace
}  // namespace stretto
