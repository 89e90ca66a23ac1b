#include "calibrate/calibrate.h"

#include <algorithm>
#include <deque>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/keyed_random.h"
#include "base/rounding.h"
#include "calibrate/calibrating_backend.h"
#include "checkpoint/formats/weight_files.h"
#include "models/registry.h"
#include "runtime/runner.h"

namespace stretto::calibrate {
namespace {

using Samples = std::vector<std::vector<Token>>;

constexpr int kSampleTokens = 512;
constexpr int kMinTokens = 4096;
constexpr int kMaxTokens = 16384;  // All of them are in one pass, so this bounds the memory as well as the time.
constexpr int kTokensPerColumn = 16;
constexpr int kSamplesWrittenTogether = 24;

struct SampleShape {
  int count;
  int tokens;  // In each.
};

SampleShape sample_shape(const TargetTraits& traits) {
  const int tokens = std::min(kSampleTokens, traits.max_context);
  return {ceil_div(std::clamp(kTokensPerColumn * traits.hidden_size, kMinTokens, kMaxTokens), tokens), tokens};
}

void report(const Job& job, std::string_view stage, uint64_t done, uint64_t total) {
  if (job.on_progress) job.on_progress(stage, done, total);
}

// A model with a cache for each of some sequences.
class Batch {
 public:
  Batch(Backend& backend, Target& model, size_t sequences)
      : model_(model), pool_(backend, backend.available_bytes()), runner_(backend) {
    for (size_t i = 0; i < sequences; ++i) caches_.emplace_back(model.cache_layout(), pool_);
    runner_.keep_all_rows();  // Every matrix is rounded for the inputs of all of them.
  }

  // Adds tokens to a sequence in the next pass, which samples the token after them if there is a request.
  void add(size_t sequence, std::span<const Token> tokens, const ScoreRequest* request = nullptr) {
    SequenceCache& cache = caches_[sequence];
    const std::span<Row> rows = plan_.add_causal({&model_, &cache}, cache.length(), tokens);
    if (request != nullptr) plan_.score(rows.back(), *request);
  }

  std::span<const Score> run() {
    plan_.reserve_slots();
    const Plan* const plan = &plan_;
    runner_.submit({&plan, 1});
    runner_.wait();
    for (const Segment& segment : plan_.segments()) segment.cache->commit(segment.rows);
    plan_.clear();
    return runner_.scores(0);
  }

 private:
  Target& model_;
  CachePool pool_;
  std::deque<SequenceCache> caches_;
  Runner runner_;
  Plan plan_;
};

// Half the samples start as the model's documents or chats do, and the others at a random token, for variety.
std::vector<Token> opening(const Job& job, int sample, int vocab_size) {
  std::vector<Token> tokens = job.prefix;
  const Token bos = job.config.get<int>("bos_token_id", kNoToken);
  if (sample % 2 == 0 && tokens.empty() && bos >= 0 && bos < vocab_size) tokens.push_back(bos);
  if (sample % 2 == 1 || tokens.empty()) tokens.push_back(static_cast<Token>(mix(sample) % vocab_size));
  return tokens;
}

// Samples from the model at temperature 1, in int8, which is faster than BF16, half its size, and all but the same.
Samples write_samples(const Job& job) {
  const std::unique_ptr<Backend> backend = make_cpu_backend({.threads = job.threads, .quantized_weights = true});
  const std::unique_ptr<Weights> weights =
      quantize_on_read(open_weights(job.folder, job.config), WeightFormat::kAffine8);
  WeightTotals totals;
  Loader loader(*backend, *weights, totals);
  const std::unique_ptr<Target> model = load_target(loader, job.config, {});

  const SampleShape shape = sample_shape(model->traits());
  Samples samples;
  for (int batches = ceil_div(shape.count, kSamplesWrittenTogether); batches > 0; --batches) {
    const int first = static_cast<int>(samples.size());
    const int count = (shape.count - first) / batches;
    for (int i = first; i < first + count; ++i) samples.push_back(opening(job, i, model->traits().vocab_size));
    const auto longest = static_cast<int>(job.prefix.size()) + 1;
    Batch batch(*backend, *model, count);
    for (int position = longest; position < shape.tokens; ++position) {
      for (int i = 0; i < count; ++i) {
        const std::span<const Token> sample = samples[first + i];
        const ScoreRequest request{.temperature = 1, .key = position_key(first + i, position, 0)};
        batch.add(i, position == longest ? sample : sample.last(1), &request);
      }
      const std::span<const Score> scores = batch.run();
      for (int i = 0; i < count; ++i) {
        if (scores[i].token == kNoToken) fail("cannot calibrate: the model's logits are not finite");
        samples[first + i].push_back(scores[i].token);
      }
      report(job, "writing calibration text", sizeof(Token) * (first * shape.tokens + count * (position + 1)),
             sizeof(Token) * shape.count * shape.tokens);
    }
  }
  return samples;
}

// All of a short text, and windows from all over a long one.
Samples cut_samples(const Job& job, const TargetTraits& traits) {
  const SampleShape shape = sample_shape(traits);
  const size_t length = std::max<ptrdiff_t>(shape.tokens - std::ssize(job.prefix), 1);
  const size_t windows = ceil_div(job.text.size(), length);
  Samples samples(std::min<size_t>(windows, kMaxTokens / shape.tokens), job.prefix);
  for (size_t i = 0; i < samples.size(); ++i) {
    const auto rest = std::span(job.text).subspan(i * windows / samples.size() * length);
    samples[i].insert(samples[i].end(), rest.begin(), rest.begin() + std::min(length, rest.size()));
    for (const Token token : samples[i]) {
      if (token >= traits.vocab_size) reject("the calibration text has token {}, which the model lacks", token);
    }
  }
  return samples;
}

}  // namespace

CalibratedModules calibrate(const Job& job) {
  ModuleIndex index(open_weights(job.folder, job.config));
  const auto on_rounded = [&] {
    report(job, "calibrating", index.total_bytes() - index.pending_bytes(), index.total_bytes());
  };
  CalibratingBackend backend(job.threads, index, on_rounded);
  WeightTotals totals;
  Loader loader(backend, index, totals);
  const std::unique_ptr<Target> model = load_target(loader, job.config, {});
  index.choose_formats(CalibratingBackend::source_of(model->head()).parts.front());

  const std::vector<std::string_view>& methods = model->traits().family.methods;
  if (job.text.empty() && std::ranges::find(methods, "autoregressive") == methods.end()) {
    reject(
        "this model cannot write its own calibration text, since it is not autoregressive; give a file with "
        "--calibration");
  }
  const Samples samples = job.text.empty() ? write_samples(job) : cut_samples(job, model->traits());

  on_rounded();
  Batch batch(backend, *model, samples.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    batch.add(i, samples[i]);
    backend.add_sequence(static_cast<int>(samples[i].size()));
  }
  batch.run();
  return index.results();
}

}  // namespace stretto::calibrate
