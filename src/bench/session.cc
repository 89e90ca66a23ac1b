#include "bench/session.h"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>

#include "base/error.h"
#include "base/keyed_random.h"

namespace stretto::bench {
namespace {

size_t peak_resident_bytes() {
  // On Linux, getrusage also counts what the parent process held before this program started.
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (size_t kibibytes = 0; word == "VmHWM:" && status >> kibibytes) return kibibytes * 1024;
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
  return usage.ru_maxrss;
#else
  return usage.ru_maxrss * size_t{1024};
#endif
}

}  // namespace

void Rig::status(const std::string& text) const {
  if (options.on_status) options.on_status(text);
}

class Session::BenchJob final : public Job {
 public:
  BenchJob(Settings settings, Prompt prompt, DecoderFactory make)
      : Job(std::move(settings), std::move(prompt)), make_(std::move(make)) {}

  std::unique_ptr<Decoder> start(const DecodeContext& context) override { return make_(context, sequence); }
  bool on_token(const Score& /*score*/, bool /*shown*/) override { return true; }
  void on_frame(std::span<const DraftCell> /*cells*/, int /*step*/, int /*total_steps*/) override {}
  void on_end(const std::exception_ptr& error) override { failure = error; }

  std::exception_ptr failure;

 private:
  DecoderFactory make_;
};

Session::Session(const Rig& rig, const SchedulerOptions& options, int tokens) : rig_(rig) {
  LoadedModel& model = rig.model;
  const MemoryPlan plan = model.memory;
  if (tokens > plan.max_context) reject("{} tokens do not fit in the model's context of {}", tokens, plan.max_context);
  const size_t needed = model.cache_bytes_per_token(/*count_sliding=*/false) * options.parallel * tokens;
  if (needed > plan.cache_bytes) {
    fail("too little memory: {} requests of {} tokens need a KV cache of {}, and {} is left for it", options.parallel,
         tokens, format_bytes(needed), format_bytes(plan.cache_bytes));
  }
  // The prefix cache keeps to half of the pool, and here it must keep every prompt. The pool takes memory only as it is
  // used, so its limit can be doubled for prompts that are known to fit.
  model.memory.cache_bytes *= 2;
  scheduler_ = std::make_unique<Scheduler>(model, options);
  model.memory = plan;
}

const Sequence& Session::add(const Settings& settings, int context, uint64_t seed, DecoderFactory make) {
  Prompt prompt;
  for (int position = 0; position < context; ++position) {
    prompt.tokens.push_back(
        static_cast<Token>(position_key(~seed, position, 0) % rig_.model.target->traits().vocab_size));
  }
  jobs_.push_back(std::make_shared<BenchJob>(settings, std::move(prompt), std::move(make)));
  scheduler_->add(jobs_.back());
  return jobs_.back()->sequence;
}

void Session::prefill() {
  while (!std::ranges::all_of(jobs_, [](const auto& job) { return job->prefilled.has_value(); })) step();
}

double Session::step() {
  const Clock::time_point started = Clock::now();
  scheduler_->step();
  const double seconds = seconds_between(started, Clock::now());
  for (const auto& job : jobs_) {
    if (job->failure) std::rethrow_exception(job->failure);
  }
  return seconds;
}

double Session::median_step(int count) {
  std::vector<double> times;
  while (std::ssize(times) < kWarmUpSteps + count && !idle()) times.push_back(step());
  if (std::ssize(times) > kWarmUpSteps) times.erase(times.begin(), times.begin() + kWarmUpSteps);
  return median(std::move(times));
}

void Session::clear() {
  MemoryUse& memory = rig_.results.memory;
  for (const auto& job : jobs_) memory.cache = std::max(memory.cache, job->peak_cache_bytes);
  // A GPU gives no memory back while a scheduler lives, so what it holds now is its peak.
  const bool on_gpu = !rig_.meter.properties().host_memory;
  const size_t total =
      on_gpu ? rig_.free_bytes - std::min(rig_.free_bytes, rig_.meter.available_bytes()) : peak_resident_bytes();
  memory.total = std::max(memory.total, total);
  scheduler_->cancel_all();
  jobs_.clear();
}

double median(std::vector<double> values) {
  STRETTO_CHECK(!values.empty());
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace stretto::bench
