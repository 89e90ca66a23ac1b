#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>
#include <vector>

#include "backend/harness.h"
#include "base/floats.h"

namespace stretto {
namespace {

constexpr float kEpsilon = 1e-6F;

struct Layer {
  AttentionShape shape;
  int span = 0;
  int pairs = 0;  // 0 leaves out the rotation.
  bool norms = false;
  bool v_is_k = false;
  bool row_scales = false;

  // Spreads the logits over a few units, so that some keys matter far more than others.
  float scale() const { return 1.5F / std::sqrt(static_cast<float>(shape.head_size)); }
};

// Head sizes 32 to 512 and groups of 1 to 8, with whole, partial, proportional and two-axis rotations.
constexpr Layer kLayers[] = {
    {.shape = {4, 2, 32}, .span = 32, .pairs = 16, .row_scales = true},
    {.shape = {9, 3, 64}, .span = 64, .pairs = 32},
    {.shape = {2, 2, 72}, .span = 36, .pairs = 36, .norms = true},
    {.shape = {8, 2, 128}, .span = 128, .pairs = 64, .norms = true, .row_scales = true},
    {.shape = {4, 2, 256}, .span = 64, .pairs = 32, .norms = true},
    {.shape = {8, 1, 512}, .span = 512, .pairs = 64, .norms = true, .v_is_k = true},
    {.shape = {3, 1, 8}},
};

// Row i of the inputs belongs to position i. The op works on the second of two layers in each page.
struct Sequence {
  Layer layer;
  Attention inputs;
  std::vector<std::byte*> pages;
  std::vector<KvRow> rows;
  bool is_canvas = false;
};

// Rows [first, first + count) of a sequence.
struct Piece {
  const Sequence* sequence;
  int first;
  int count;
};

enum class Use : uint8_t { kStoreAndAttend, kStore, kAttend };

std::vector<KvRow> causal_rows(int length, int window) {
  std::vector<KvRow> rows(length);
  for (int i = 0; i < length; ++i) rows[i] = {i, std::max(0, i + 1 - window), i + 1};
  return rows;
}

// One head of one row, normalized and rotated.
std::vector<double> twin_head(const Floats& x, int row, int head, int size, bool normalize, const Floats& weight,
                              const Floats& angles, int span) {
  std::vector<double> y(size);
  for (int d = 0; d < size; ++d) y[d] = x(row, head * size + d);
  if (normalize) {
    const double rms = std::sqrt(std::inner_product(y.begin(), y.end(), y.begin(), 0.0) / size + kEpsilon);
    for (int d = 0; d < size; ++d) y[d] *= (weight.rows > 0 ? weight(0, d) : 1.0) / rms;
  }
  for (int pair = 0; pair < angles.cols / 2; ++pair) {
    const int low = pair / (span / 2) * span + pair % (span / 2);
    const int high = low + span / 2;
    const double cosine = angles(row, 2 * pair);
    const double sine = angles(row, 2 * pair + 1);
    std::tie(y[low], y[high]) = std::pair(y[low] * cosine - y[high] * sine, y[high] * cosine + y[low] * sine);
  }
  return y;
}

class AttentionTest : public BackendTest {
 protected:
  Sequence make_sequence(const Layer& layer, std::vector<KvRow> rows) {
    const auto [heads, kv_heads, size] = layer.shape;
    const int length = static_cast<int>(rows.size());
    Attention op{.layer_offset = backend().page_layer_bytes(layer.shape), .epsilon = kEpsilon, .scale = layer.scale()};
    op.q = random_rows(length, heads * size);
    op.k = random_rows(length, kv_heads * size);
    op.v = layer.v_is_k ? op.k : random_rows(length, kv_heads * size);
    if (layer.norms) {
      op.q_norm = random_rows(1, size);
      op.k_norm = random_rows(1, size);
      op.normalize_v = layer.v_is_k;
    }
    if (layer.pairs > 0) op.rotation = {random_rows(length, 2 * layer.pairs, Element::kF32, 0.7F), layer.span};
    if (layer.row_scales) {
      std::vector<float> scales(length);
      for (float& scale : scales) scale = uniform(0.5F, 1.2F);
      op.row_scales = upload(scales);
    }
    Sequence sequence{layer, op, {}, std::move(rows)};
    renew_pages(sequence);
    return sequence;
  }

  // Full of NaN, and in falling order of address.
  void renew_pages(Sequence& sequence) {
    const size_t count = (sequence.rows.size() + kPageSlots - 1) / kPageSlots;
    const size_t page_bytes = 2 * sequence.inputs.layer_offset;
    std::byte* memory = allocate(count * page_bytes);
    sequence.pages.clear();
    for (size_t i = count; i > 0; --i) sequence.pages.push_back(memory + (i - 1) * page_bytes);
  }

  // One op over all the pieces, with the norms of the first.
  Floats run(const std::vector<Piece>& pieces, Use use = Use::kStoreAndAttend) {
    const AttentionShape& shape = pieces[0].sequence->layer.shape;
    std::vector<KvSegment> segments;
    std::vector<KvRow> rows;
    for (const auto& [sequence, first, count] : pieces) {
      segments.push_back({count, sequence->pages, sequence->is_canvas});
      rows.insert(rows.end(), sequence->rows.begin() + first, sequence->rows.begin() + first + count);
    }
    Attention op = pieces[0].sequence->inputs;
    op.q = use == Use::kStore ? Rows{} : stack(pieces, [](const Attention& all) { return all.q; });
    op.k = use == Use::kAttend ? Rows{} : stack(pieces, [](const Attention& all) { return all.k; });
    op.v = use == Use::kAttend ? Rows{} : stack(pieces, [](const Attention& all) { return all.v; });
    if (op.rotation.angles)
      op.rotation.angles = stack(pieces, [](const Attention& all) { return all.rotation.angles; });
    if (op.row_scales.size > 0)
      op.row_scales = upload(stack(pieces, [](const Attention& all) { return column(all.row_scales); }, {}).values);
    if (op.q) op.out = make_rows(op.q.count, op.q.width, operand());
    op.plan = backend().plan_attention(shape, segments, rows);
    backend().attention(op);
    return read(op.out);
  }

  // Rewrites the rows from `base` on as a random tree: row base + i is a node in slot base + i.
  void grow_tree(Sequence& sequence, int base, int window) {
    for (int node = 0; base + node < std::ssize(sequence.rows); ++node) {
      const int parent = node % 3 == 1 ? node - 1 : uniform_int(node + 1) - 1;
      const uint64_t path = (parent < 0 ? 0 : sequence.rows[base + parent].path) | uint64_t{1} << node;
      const int hi = base + std::popcount(path);
      sequence.rows[base + node] = {base + node, std::max(0, hi - window), hi, path};
    }
  }

  // Runs a node's path as a chain, which overwrites the slots from `base` on, and returns the node's result.
  Floats run_as_chain(Sequence chain, int base, int row) {
    const KvRow node = chain.rows[row];
    std::vector<Piece> pieces;
    for (uint64_t rest = node.path; rest != 0; rest &= rest - 1) {
      const int source = base + std::countr_zero(rest);
      chain.rows[source].slot = chain.rows[source].hi - 1;
      chain.rows[source].path = 0;
      pieces.push_back({&chain, source, 1});
    }
    return run(pieces).slice(node.hi - base - 1, 1);
  }

  // The last `count` of `length` rows see each other, and `window` keys before them. All keys are stored.
  Sequence make_canvas(const Layer& layer, int length, int count, int window) {
    Sequence sequence = make_sequence(layer, causal_rows(length, length));
    const int first = length - count;
    for (int row = first; row < length; ++row) sequence.rows[row] = {row, std::max(0, first - window), length};
    store(sequence, length);
    sequence.is_canvas = true;
    return sequence;
  }

  void store(const Sequence& sequence, int count) { run({{&sequence, 0, count}}, Use::kStore); }

  Doubles twin(const Piece& piece) {
    const auto& [layer, op, pages, rows, is_canvas] = *piece.sequence;
    const auto [heads, kv_heads, size] = layer.shape;
    const Floats q = read(op.q), k = read(op.k), v = read(op.v), angles = read(op.rotation.angles);
    const Floats q_norm = read(op.q_norm), k_norm = read(op.k_norm), row_scales = read(column(op.row_scales));
    Doubles out(piece.count, heads * size);
    std::vector<std::vector<double>> keys(k.rows), values(k.rows);
    for (int head = 0; head < heads; ++head) {
      const int group = heads / kv_heads;
      for (int i = 0; head % group == 0 && i < k.rows; ++i) {
        keys[i] = twin_head(k, i, head / group, size, layer.norms, k_norm, angles, layer.span);
        values[i] = twin_head(v, i, head / group, size, op.normalize_v, {}, {}, 0);
      }
      for (int i = 0; i < piece.count; ++i) {
        const int row = piece.first + i;
        const std::vector<double> query = twin_head(q, row, head, size, layer.norms, q_norm, angles, layer.span);
        const double scale = op.scale * (layer.row_scales ? row_scales(row, 0) : 1.0);
        double* sum = &out(i, head * size);
        double total = 0;
        for (int key = rows[row].lo; key < rows[row].hi; ++key) {
          const double weight =
              std::exp(scale * std::inner_product(query.begin(), query.end(), keys[key].begin(), 0.0));
          total += weight;
          for (int d = 0; d < size; ++d) sum[d] += weight * values[key][d];
        }
        for (int d = 0; d < size; ++d) sum[d] /= total;
      }
    }
    return out;
  }

  // Values reach 3 and logits about 8, and a logit's absolute error is its weight's relative one. So some 24 unit
  // roundoffs bound the error where rounding to BF16 dominates; F32 also rounds within sums of up to 512 terms.
  void expect_twin(const Piece& piece, Use use = Use::kStoreAndAttend) {
    EXPECT_TRUE(all_close(run({piece}, use), twin(piece), on_gpu() ? 24 * 0x1p-9 : 400 * 0x1p-24))
        << "head size " << piece.sequence->layer.shape.head_size << ", from row " << piece.first;
  }

 private:
  static Rows column(DeviceSpan<const float> values) {
    return {reinterpret_cast<std::byte*>(const_cast<float*>(values.data)), values.size, 1, 1};
  }

  // The pieces' rows of one input, one after another.
  Floats stack(const std::vector<Piece>& pieces, Rows (*input)(const Attention&), Floats stacked) {
    for (const auto& [sequence, first, count] : pieces) {
      const Floats part = read(input(sequence->inputs).slice(first, count));
      stacked.values.insert(stacked.values.end(), part.values.begin(), part.values.end());
      stacked.rows += count;
      stacked.cols = part.cols;
    }
    return stacked;
  }
  Rows stack(const std::vector<Piece>& pieces, Rows (*input)(const Attention&)) {
    if (pieces.size() > 1) return upload(stack(pieces, input, {}));
    return input(pieces[0].sequence->inputs).slice(pieces[0].first, pieces[0].count);
  }
};
STRETTO_ON_EVERY_BACKEND(AttentionTest);

// What holds to the bit, whatever the cache's format.
class AttentionBitsTest : public AttentionTest {};
STRETTO_ON_EVERY_BACKEND(AttentionBitsTest);
INSTANTIATE_TEST_SUITE_P(Fp8, AttentionBitsTest, testing::ValuesIn(fp8_kv_devices()),
                         testing::PrintToStringParamName());

class Fp8CacheTest : public AttentionTest {
 protected:
  // Rounds each head to FP8 under the smallest power of two that brings it into range.
  static Floats rounded(Floats x, int head_size) {
    for (size_t first = 0; first < x.values.size(); first += head_size) {
      const std::span head = std::span(x.values).subspan(first, head_size);
      const float largest = std::max(std::ranges::max(head), -std::ranges::min(head));
      const float scale = std::exp2(std::ceil(std::log2(largest / 448)));
      for (float& value : head) value = from_e4m3(to_e4m3(value / scale)) * scale;
    }
    return x;
  }
};
INSTANTIATE_TEST_SUITE_P(, Fp8CacheTest, testing::ValuesIn(fp8_kv_devices()), testing::PrintToStringParamName());

TEST_P(AttentionTest, PrefillMatchesTwin) {
  for (const Layer& layer : kLayers) {
    const Sequence sequence = make_sequence(layer, causal_rows(77, 77));
    expect_twin({&sequence, 0, 77});
  }
}

TEST_P(AttentionTest, DecodingMatchesTwin) {
  for (const Layer& layer : kLayers) {
    const int length = layer.shape.head_size <= 64 ? 4300 : 700;
    const Sequence sequence = make_sequence(layer, causal_rows(length, length));
    store(sequence, length - 6);
    expect_twin({&sequence, length - 6, 1});
    expect_twin({&sequence, length - 5, 5});
  }
}

TEST_P(AttentionTest, BlockSeesItsLaterRows) {
  for (const Layer& layer : kLayers) {
    Sequence sequence = make_sequence(layer, causal_rows(141, 141));
    for (int row = 120; row < 141; ++row) sequence.rows[row].hi = 141;
    store(sequence, 120);
    expect_twin({&sequence, 120, 21});
  }
}

TEST_P(AttentionTest, CanvasMatchesTwin) {
  for (const Layer& layer : std::span(kLayers).subspan(4, 2)) {
    for (const int window : {1100, 700}) {
      const Sequence sequence = make_canvas(layer, 1100, 19, window);
      expect_twin({&sequence, 1100 - 19, 19});
    }
  }
}

TEST_P(AttentionTest, WindowNeedsNothingBelowIt) {
  for (const Layer& layer : kLayers) {
    Sequence sequence = make_sequence(layer, causal_rows(310, 75));
    const int lo = sequence.rows[290].lo;
    std::fill_n(sequence.pages.begin(), lo / kPageSlots, nullptr);
    run({{&sequence, lo, 290 - lo}}, Use::kStore);
    expect_twin({&sequence, 290, 20});
  }
}

TEST_P(AttentionTest, RowsMaySeeRangesThatLieApart) {
  Sequence sequence = make_sequence(kLayers[1], causal_rows(400, 400));
  std::fill_n(sequence.pages.begin() + 2, 7, nullptr);
  run({{&sequence, 3, 37}, {&sequence, 50, 10}, {&sequence, 300, 33}}, Use::kStore);
  std::ranges::copy(std::vector<KvRow>{{-1, 300, 333}, {-1, 3, 40}, {-1, 50, 60}, {-1, 7, 8}}, &sequence.rows[396]);
  expect_twin({&sequence, 396, 4}, Use::kAttend);
}

TEST_P(AttentionTest, RowsWithoutSlotOrKvWriteNothing) {
  Sequence sequence = make_sequence(kLayers[3], causal_rows(53, 53));
  store(sequence, 50);
  sequence.rows[50] = {0, 0, 50};
  expect_twin({&sequence, 50, 1}, Use::kAttend);
  sequence.rows[51] = sequence.rows[52] = {-1, 0, 50};
  expect_twin({&sequence, 51, 2});
}

// With equal weights and one-hot values, a key that is dropped or taken twice changes a count by a large share.
TEST_P(AttentionBitsTest, CountsEveryVisibleKeyOnce) {
  constexpr int kLength = 17000;
  constexpr int kSize = 128;
  Sequence sequence = make_sequence({.shape = {1, 1, kSize}}, causal_rows(kLength, kLength));
  Floats one_hot(kLength, kSize);
  for (int key = 0; key < kLength; ++key) one_hot(key, key % kSize) = 1;
  sequence.inputs.v = upload(one_hot);
  sequence.inputs.scale = 0;
  store(sequence, kLength);
  for (const int count : {3, 200}) {
    Doubles shares(count, kSize);
    for (int row = 0; row < count; ++row) {
      const int lo = row % 3 == 0 ? 0 : uniform_int(kLength);
      const int hi = row == 0 ? kLength : lo + 1 + uniform_int(kLength - lo);
      sequence.rows[row] = {-1, lo, hi};
      for (int key = lo; key < hi; ++key) shares(row, key % kSize) += 1.0 / (hi - lo);
    }
    // The sums are exact, so only the result is rounded. One key is at least 1/133 of a count.
    EXPECT_TRUE(all_close(run({{&sequence, 0, count}}, Use::kAttend), shares, 0, on_gpu() ? 0x1p-8 : 1e-5));
  }
}

TEST_P(AttentionBitsTest, ChunkingChangesNoBit) {
  for (const Layer& layer : kLayers) {
    const int length = on_gpu() && !brief() ? 2500 : 12000 / std::max(layer.shape.head_size, 20) + 130;
    for (const int window : {length, length / 3}) {
      Sequence sequence = make_sequence(layer, causal_rows(length, window));
      const Floats whole = run({{&sequence, 0, length}});
      renew_pages(sequence);
      const int sizes[] = {1, 2, length / 4, 1, 7, 32, 1, 16};
      for (int first = 0, step = 0; first < length; ++step) {
        const int count = std::min(sizes[step % std::size(sizes)], length - first);
        ASSERT_TRUE(same_bits(run({{&sequence, first, count}}), whole.slice(first, count)))
            << "head size " << layer.shape.head_size << ", window " << window << ", from row " << first;
        first += count;
      }
    }
  }
}

TEST_P(AttentionBitsTest, BatchingChangesNoBit) {
  for (const Layer& layer : kLayers) {
    const std::pair<int, int> lengths_and_rows[] = {
        {layer.shape.head_size <= 128 ? 2300 : 600, 1}, {40, 40}, {300, 9}, {1, 1}};
    std::vector<Sequence> sequences;
    sequences.reserve(std::size(lengths_and_rows));
    std::vector<Piece> pieces;
    for (const auto& [length, rows] : lengths_and_rows) {
      Sequence& sequence = sequences.emplace_back(make_sequence(layer, causal_rows(length, length)));
      sequence.inputs.q_norm = sequences[0].inputs.q_norm;
      sequence.inputs.k_norm = sequences[0].inputs.k_norm;
      if (length > rows) store(sequence, length - rows);
      pieces.push_back({&sequence, length - rows, rows});
    }
    const Floats batched = run(pieces);
    int first = 0;
    for (const Piece& piece : pieces) {
      EXPECT_TRUE(same_bits(batched.slice(first, piece.count), run({piece}))) << "head size " << layer.shape.head_size;
      first += piece.count;
    }
  }
}

// A GPU prepares, attends and folds in one launch when a few sequences have one row each.
TEST_P(AttentionBitsTest, PlainDecodingHasTheBitsOfAPrefill) {
  constexpr int kSteps = 3;
  for (const Layer& layer : kLayers) {
    std::vector<Sequence> sequences;
    std::vector<Floats> prefilled;
    for (const int length : {kSteps, 130, on_gpu() && !brief() ? 1700 : 258}) {
      Sequence& sequence = sequences.emplace_back(make_sequence(layer, causal_rows(length, length)));
      sequence.inputs.q_norm = sequences[0].inputs.q_norm;
      sequence.inputs.k_norm = sequences[0].inputs.k_norm;
      prefilled.push_back(run({{&sequence, 0, length}}).slice(length - kSteps, kSteps));
      renew_pages(sequence);
      if (length > kSteps) store(sequence, length - kSteps);
    }
    for (int step = 0; step < kSteps; ++step) {
      std::vector<Piece> pieces;
      pieces.reserve(sequences.size());
      for (const Sequence& sequence : sequences) {
        pieces.push_back({&sequence, static_cast<int>(sequence.rows.size()) - kSteps + step, 1});
      }
      const Floats decoded = run(pieces);
      for (int i = 0; i < decoded.rows; ++i) {
        EXPECT_TRUE(same_bits(decoded.slice(i, 1), prefilled[i].slice(step, 1)))
            << "head size " << layer.shape.head_size << ", sequence " << i << ", step " << step;
      }
    }
  }
}

// Each has so many keys that its block goes round its ring many times, and with few of them each has an SM to itself.
TEST_P(AttentionBitsTest, RequestsWithLongContextsDecodeAsInAPrefill) {
  if (!on_gpu()) GTEST_SKIP() << "only the GPU chooses among tilings";
  const int length = brief() ? 1100 : 6000;
  for (const Layer& layer : {kLayers[1], kLayers[3]}) {
    std::vector<Sequence> sequences(brief() ? 40 : 20, make_sequence(layer, causal_rows(length, length)));
    const Floats prefilled = run({{sequences.data(), 0, length}});
    std::vector<Piece> pieces;
    for (Sequence& sequence : sequences) {
      const int row = length - 1 - 7 * static_cast<int>(pieces.size());
      renew_pages(sequence);
      store(sequence, row);
      pieces.push_back({&sequence, row, 1});
      if (pieces.size() % 5 != 0) continue;
      const Floats decoded = run(pieces);
      for (int i = 0; i < decoded.rows; ++i) {
        ASSERT_TRUE(same_bits(decoded.slice(i, 1), prefilled.slice(pieces[i].first, 1)))
            << "head size " << layer.shape.head_size << ", request " << i << " of " << decoded.rows;
      }
    }
  }
}

// A compact denoiser runs only some of a canvas's rows, and another request's prompt may share the pass.
TEST_P(AttentionBitsTest, CanvasRowsHaveTheSameBitsInAnyCompany) {
  const int length = on_gpu() && !brief() ? 9000 : 700;
  const int count = on_gpu() && !brief() ? 256 : 24;
  for (const Layer& layer : std::span(kLayers).subspan(4, 2)) {
    const Sequence sequence = make_canvas(layer, length, count, length);
    Sequence prompt = sequence;
    prompt.is_canvas = false;
    const Piece canvas{&sequence, length - count, count};
    const Piece other{&prompt, length - count - 9, 9};
    const Floats whole = run({canvas}, Use::kAttend);
    for (const int rows : {1, 5, count / 2 + 1}) {
      EXPECT_TRUE(same_bits(run({{&sequence, length - rows, rows}}, Use::kAttend), whole.slice(count - rows, rows)))
          << "head size " << layer.shape.head_size << ", " << rows << " rows";
    }
    const Floats batch = run({other, canvas, canvas, canvas, canvas, canvas}, Use::kAttend);
    EXPECT_TRUE(same_bits(batch.slice(0, other.count), run({other}, Use::kAttend)));
    EXPECT_TRUE(same_bits(batch.slice(batch.rows - count, count), whole));
  }
}

// Logits grow slowly or fast, within a chunk and across several.
TEST_P(AttentionTest, LogitsMayRiseSteeply) {
  constexpr int kLength = 400;
  for (const float slope : {0.0625F, 0.125F, 1.0F}) {
    Sequence sequence = make_sequence({.shape = {1, 1, 64}}, causal_rows(kLength, kLength));
    Floats queries(kLength, 64);
    Floats keys(kLength, 64);
    for (int row = 0; row < kLength; ++row) {
      queries(row, 0) = row % 3 == 0 ? -1 : 1;
      const int pair = row / 2;
      keys(row, 0) = slope * static_cast<float>(pair);
    }
    sequence.inputs.q = upload(queries);
    sequence.inputs.k = upload(keys);
    sequence.inputs.scale = 2 * std::numbers::ln2_v<float>;  // Logits in base 2 are then exact in BF16.
    const Floats whole = run({{&sequence, 0, kLength}});
    EXPECT_TRUE(all_close(whole, twin({&sequence, 0, kLength}), on_gpu() ? 24 * 0x1p-9 : 1e-3)) << "slope " << slope;
    for (const int row : {100, 255, 398}) EXPECT_TRUE(same_bits(run({{&sequence, row, 1}}), whole.slice(row, 1)));
  }
}

// Bases at the start, within a step, just before a chunk ends, and after many chunks; a window shorter than a path.
TEST_P(AttentionBitsTest, TreeNodesHaveTheBitsOfChains) {
  struct Tree {
    int base, nodes, window;
  };
  for (const Layer& layer : kLayers) {
    const int far = layer.shape.head_size <= 128 ? 1278 : 510;
    for (const auto [base, nodes, window] :
         {Tree{0, 9, 99}, {150, 64, 999}, {126, 20, 2}, {125, 64, 4}, {far, 23, 9999}, {260, 9, 70}}) {
      Sequence sequence = make_sequence(layer, causal_rows(base + nodes, window));
      grow_tree(sequence, base, window);
      const int first = std::max(base - 1, 0);
      if (first > 0) store(sequence, first);
      const Floats tree = run({{&sequence, first, base + nodes - first}});
      for (int row = base + nodes - 1; row >= base; row -= brief() ? nodes : 1 + nodes / 24) {
        ASSERT_TRUE(same_bits(tree.slice(row - first, 1), run_as_chain(sequence, base, row)))
            << "head size " << layer.shape.head_size << ", base " << base << ", row " << row;
      }
    }
  }
}

// So many trees that no tile is split, each with some rows that leave out the path because they need none.
TEST_P(AttentionBitsTest, BatchOfTreesChangesNoBit) {
  constexpr int kBase = 700;
  constexpr int kNodes = 12;
  Sequence sequence = make_sequence(kLayers[1], causal_rows(kBase + kNodes + 1, 999));
  grow_tree(sequence, kBase, 999);
  sequence.rows[kBase + 1].path = 0;
  sequence.rows.back() = {-1, 3, 40};
  const Piece tree{&sequence, kBase, kNodes + 1};
  store(sequence, kBase + kNodes);
  const Floats batch = run(std::vector(60, tree), Use::kAttend);
  for (int row = 0; row < tree.count; ++row) {
    EXPECT_TRUE(same_bits(batch.slice(59 * tree.count + row, 1), run({{&sequence, kBase + row, 1}}, Use::kAttend)))
        << row;
  }
}

TEST_P(AttentionBitsTest, MovedKvServesFromItsNewSlots) {
  for (const Layer& layer : kLayers) {
    Sequence sequence = make_sequence(layer, causal_rows(100, 100));
    store(sequence, 100);
    // Slot 33 is read before it is overwritten, and slot 64 after.
    const std::vector<SlotMove> moves = {{30, 30}, {33, 31}, {40, 32}, {70, 33}, {93, 64}, {64, 34}};
    uint64_t path = 0;
    for (const int slot : {30, 33, 40, 70, 93}) path |= uint64_t{1} << (slot - 30);
    sequence.rows[99] = {-1, 0, 35, path};
    const Floats gathered = run({{&sequence, 99, 1}}, Use::kAttend);
    backend().move_kv({layer.shape, 2, sequence.pages, moves});
    run_queued();
    sequence.rows[99].path = 0;
    EXPECT_TRUE(same_bits(run({{&sequence, 99, 1}}, Use::kAttend), gathered)) << "head size " << layer.shape.head_size;
  }
}

// A GPU gives a pass with this much work to its widest tiles, whose first item folds many chunks; a lone row does
// neither.
TEST_P(AttentionBitsTest, ManyRowsAfterALongContextHaveTheBitsOfOne) {
  if (!on_gpu()) GTEST_SKIP() << "only the GPU chooses among tilings";
  const int base = brief() ? 1100 : 8300;
  constexpr int kNodes = 64;
  for (const Layer& layer : std::span(kLayers).subspan(3, 3)) {
    Sequence sequence = make_sequence(layer, causal_rows(base + kNodes, base + kNodes));
    grow_tree(sequence, base, base + kNodes);
    store(sequence, base + kNodes);
    for (const Piece piece : {Piece{&sequence, base - 290, 290}, {&sequence, base - 1, 1 + kNodes}}) {
      for (const int copies : {1, 5}) {
        const Floats batch = run(std::vector(copies, piece), Use::kAttend);
        for (int row = piece.count - 1; row >= 0; row -= 16) {
          ASSERT_TRUE(same_bits(batch.slice((copies - 1) * piece.count + row, 1),
                                run({{&sequence, piece.first + row, 1}}, Use::kAttend)))
              << "head size " << layer.shape.head_size << ", " << copies << " copies, row " << piece.first + row;
        }
      }
    }
  }
}

TEST_P(Fp8CacheTest, AttendsToTheRoundedKeysAndValues) {
  for (const Layer& layer : kLayers) {
    Sequence sequence = make_sequence({layer.shape}, causal_rows(300, 300));
    const Floats attended = run({{&sequence, 0, 300}}).slice(280, 20);
    for (Rows* input : {&sequence.inputs.k, &sequence.inputs.v}) {
      *input = upload(rounded(read(*input), layer.shape.head_size));
    }
    EXPECT_TRUE(all_close(attended, twin({&sequence, 280, 20}), 24 * 0x1p-9)) << "head size " << layer.shape.head_size;
  }
}

// A row that sees one key returns its value. Their magnitudes span far more than FP8's range.
TEST_P(Fp8CacheTest, ScalesEachTokenAndHead) {
  for (const int size : {8, 72, 128, 256, 512}) {
    Sequence sequence = make_sequence({{2, 2, size}}, causal_rows(70, 1));
    Floats values = random_floats(70, 2 * size);
    for (size_t i = 0; i < values.values.size(); ++i) {
      values.values[i] = std::ldexp(values.values[i], 13 - static_cast<int>(i / size * 7 % 45));
    }
    sequence.inputs.v = upload(values);
    const Floats expected = rounded(values, size);
    Doubles exact(expected.rows, expected.cols);
    std::ranges::copy(expected.values, exact.values.begin());
    EXPECT_TRUE(all_close(run({{&sequence, 0, 70}}), exact, 0)) << "head size " << size;
  }
  EXPECT_LT(backend().page_layer_bytes({8, 8, 128}), 1.05 * 2 * 8 * kPageSlots * 128);
}

}  // namespace
}  // namespace stretto
