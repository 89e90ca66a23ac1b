#include "engine/scheduler.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"

namespace stretto {
namespace {

// A request that fails with the device to itself starts again this often, each time with shorter chunks.
constexpr int kMaxRetries = 3;

// The store of replies grows to 24 bytes a token, which should stay small beside the memory that the cache was given.
int reply_store_tokens(size_t cache_bytes) {
  constexpr size_t kCacheBytesPerToken = 256;
  return static_cast<int>(std::bit_floor(std::clamp<size_t>(cache_bytes / kCacheBytesPerToken, 1 << 12, 1 << 20)));
}

bool is_usable(const Score& score) { return score.token != kNoToken && !std::isnan(score.logprob); }

// The message, if the error says that the device can run nothing more; otherwise empty.
std::string device_failure(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Error& failure) {
    return failure.code() == ErrorCode::kDeviceFailed ? failure.what() : "";
  } catch (...) {
    return "";
  }
}

}  // namespace

Scheduler::Scheduler(LoadedModel& model, const SchedulerOptions& options)
    : options_(options),
      prefill_limits_{model.memory.prefill_rows, model.backend->properties().mixed_prefill_rows},
      wakes_during_passes_(model.backend->properties().asynchronous),
      pool_(*model.backend, model.memory.cache_bytes),
      replies_(reply_store_tokens(model.memory.cache_bytes)),
      context_{*model.target, model.drafter.get(), pool_, costs_, options.prefix_cache ? &replies_ : nullptr},
      runner_(*model.backend),
      prefixes_(pool_, options.prefix_cache),
      slots_(options.parallel) {}

void Scheduler::step() {
  drop_cancelled();
  admit();
  share_rows();
  begin_costing();
  while (run(Phase::kDrafter)) {
    // A drafter that looks at each draft before it makes the next takes several passes.
  }
  // Now a drafter's cache has caught up with a prefill, and no sliding page of the last chunk is gone yet.
  for (Running& entry : running_) {
    Caches& caches = entry.decoder->caches;
    prefixes_.store_reached(*entry.job, caches, entry.snapshots);
    caches.target.trim();
    if (caches.drafter) caches.drafter->trim();
  }
  run(Phase::kTarget);
}

void Scheduler::drop_cancelled() {
  for (Running& entry : running_) {
    if (entry.job->cancelled) end(entry, nullptr);
  }
  remove_stopped();
  waiting_.remove_if([](const std::shared_ptr<Job>& job) {
    const bool cancelled = job->cancelled;
    if (cancelled) job->on_end(nullptr);
    return cancelled;
  });
}

void Scheduler::cancel_all() {
  for (Running& entry : running_) entry.job->cancelled = true;
  for (const std::shared_ptr<Job>& job : waiting_) job->cancelled = true;
  drop_cancelled();
}

void Scheduler::share_rows() {
  demands_.clear();
  for (const Running& entry : running_) {
    const Settings& settings = entry.job->sequence.settings();
    const int left = entry.decoder->prefill_rows_left();
    const int chunk = std::min(settings.prefill_step_size, std::max(1, prefill_limits_.rows >> 2 * entry.job->retries));
    demands_.push_back({left, left > 0 ? chunk : settings.method->rows_per_pass(settings, context_.target.traits())});
  }
  const std::vector<int> shares = share_prefill_rows(demands_, prefill_limits_);
  auto share = shares.begin();
  for (Running& entry : running_) entry.prefill_rows = *share++;
}

void Scheduler::begin_costing() {
  Load load{.auto_requests = 0, .other_rows = other_rows_};
  for (const Running& entry : running_) {
    load.auto_requests += entry.decoder->uses_cost_model();
    load.kv_tokens += entry.job->sequence.size();
  }
  if (load.auto_requests == std::ssize(running_)) load.other_rows = 0;
  costs_.begin_step(load);
}

// Returns whether any rows ran.
bool Scheduler::run(Phase phase) {
  const Clock::time_point started = Clock::now();
  planned_.clear();
  plans_.clear();
  int rows = 0;
  int other_rows = 0;
  int scores = 0;
  bool has_prefill = false;
  for (Running& entry : running_) {
    plan(entry, phase);
    if (!entry.decoder) continue;
    // Encoding an image takes time too, although it adds no rows.
    has_prefill |= entry.decoder->prefilling() && (phase == Phase::kTarget || !entry.plan.empty());
    if (entry.plan.empty()) continue;
    planned_.push_back(&entry);
    plans_.push_back(&entry.plan);
    const int count = static_cast<int>(entry.plan.rows().size());
    rows += count;
    scores += static_cast<int>(entry.plan.requests().size());
    if (!entry.decoder->prefilling() && !entry.decoder->uses_cost_model()) other_rows += count;
  }

  if (!plans_.empty()) {
    try {
      runner_.submit(plans_);
      wake_readers();
      runner_.wait();
    } catch (...) {
      recover(planned_, std::current_exception());
      planned_.clear();
    }
  } else if (phase == Phase::kTarget) {
    wake_readers();
  }
  if (!planned_.empty() && !has_prefill) {
    const double seconds = seconds_between(started, Clock::now());
    if (phase == Phase::kTarget) {
      costs_.record_pass(rows, seconds);
    } else if (scores > 0) {
      costs_.record_drafting(scores, seconds);
    }
  }
  if (phase == Phase::kTarget && !planned_.empty()) {
    ++passes_;
    other_rows_ = other_rows;
  }
  for (size_t i = 0; i < planned_.size(); ++i) take(*planned_[i], runner_.scores(i), phase);
  for (Running* entry : planned_) {
    if (!entry->decoder || !entry->job->sequence.finish_reason()) continue;
    if (prefixes_.serves(*entry->decoder)) catch_drafter_up(*entry);
    end(*entry, nullptr);
  }
  remove_stopped();
  if (!wakes_during_passes_) wake_readers();
  return !planned_.empty();
}

// Requests are planned from the oldest on, so the one that is preempted is not in this pass yet. It may be the one that
// needs the room.
void Scheduler::plan(Running& entry, Phase phase) {
  Running* const self = &entry;
  bool on_device = false;
  while (entry.decoder) {
    Decoder& decoder = *entry.decoder;
    entry.plan.clear();
    try {
      if (phase == Phase::kDrafter) {
        decoder.plan_drafter(entry.plan);
      } else if (entry.prefill_rows > 0 || !decoder.prefilling()) {
        // The tower's activations are large, so one image at a time is half encoded.
        const auto holds_tower = [&](const Running& other) {
          return &other != self && other.decoder && other.decoder->images.mid_image();
        };
        if (decoder.prefilling() && std::ranges::none_of(running_, holds_tower)) {
          on_device = true;
          decoder.images.encode(decoder.caches.target.length(), entry.prefill_rows);
        }
        on_device = false;
        decoder.plan(entry.plan, entry.prefill_rows);
      }
      entry.plan.reserve_slots();
      return;
    } catch (const CacheFull&) {
      if (prefixes_.evict_some()) continue;
      if (alive() == 1) return recover({&self, 1}, std::current_exception());
      preempt(*std::find_if(running_.rbegin(), running_.rend(),
                            [](const Running& other) { return other.decoder != nullptr; }));
      slots_ = alive();
    } catch (...) {
      return on_device ? recover({&self, 1}, std::current_exception()) : end(entry, std::current_exception());
    }
  }
}

void Scheduler::take(Running& entry, std::span<const Score> scores, Phase phase) {
  Job& job = *entry.job;
  try {
    if (phase == Phase::kTarget) {
      if (!std::ranges::all_of(scores, is_usable)) fail("the model gave no usable token: its logits are not numbers");
      const int passes = entry.plan.segments().back().pass_index + 1;
      job.sequence.counters.passes += passes;
      if (job.prefilled) job.sequence.counters.decode_passes += passes;
    }
    job.peak_cache_bytes = std::max(job.peak_cache_bytes, pool_.used_bytes());
    entry.decoder->take(entry.decoder->take_prompt_scores(scores));
    if (!job.prefilled && !entry.decoder->prefilling()) job.prefilled = Clock::now();
  } catch (...) {
    end(entry, std::current_exception());
  }
}

// Handing tokens to a thread and waking it takes microseconds, which for hundreds of requests adds up to milliseconds
// in which a GPU would idle. So there it waits until the next pass has started.
void Scheduler::wake_readers() {
  for (const Running& entry : running_) entry.job->wake_reader();
}

// A request with a drafter reuses a prefix only as far as the drafter has read it too, and a finished request's drafter
// may lag by some pages.
void Scheduler::catch_drafter_up(Running& entry) {
  Caches& caches = entry.decoder->caches;
  if (!caches.drafter || caches.drafter->length() / kPageSlots >= caches.target.length() / kPageSlots) return;
  try {
    entry.plan.clear();
    entry.decoder->plan_drafter(entry.plan);
    if (entry.plan.empty()) return;
    entry.plan.reserve_slots();
    const Plan* plan = &entry.plan;
    runner_.submit({&plan, 1});
    runner_.wait();
    entry.decoder->take(runner_.scores(0));
  } catch (const std::exception&) {
    caches.drafter.reset();  // The reply is complete, and only the target's cache gets stored.
  }
}

// The usual cause is memory that ran out for a pass's activations, or a pool whose slabs are cut to the wrong sizes.
// Half a pass may have run, so the requests start again from their tokens, with all memory that can be freed and fewer
// of them at once. If one of them is itself the cause, it ends up alone, and only it fails.
void Scheduler::recover(std::span<Running* const> affected, const std::exception_ptr& error) {
  if (std::string message = device_failure(error); !message.empty()) failure_ = std::move(message);
  const int before = alive();
  std::for_each(affected.rbegin(), affected.rend(), [&](Running* entry) {
    if (!failure_.empty() || (before == 1 && entry->job->retries++ == kMaxRetries)) {
      end(*entry, error);
    } else {
      preempt(*entry);
    }
  });
  while (prefixes_.evict_some()) {
  }
  pool_.release_empty_slabs();
  slots_ = std::max(1, before / 2);
}

void Scheduler::preempt(Running& entry) {
  entry.decoder = nullptr;
  entry.job->wake_reader();
  waiting_.push_front(entry.job);
  ++preemptions_;
}

void Scheduler::end(Running& entry, const std::exception_ptr& error) {
  if (!error) prefixes_.store_all(*entry.job, *entry.decoder);
  entry.decoder = nullptr;
  slots_ = std::min(2 * slots_, options_.parallel);
  entry.job->on_end(error);
}

int Scheduler::alive() const {
  return static_cast<int>(
      std::ranges::count_if(running_, [](const Running& entry) { return entry.decoder != nullptr; }));
}

void Scheduler::remove_stopped() {
  running_.remove_if([](const Running& entry) { return !entry.decoder; });
}

EngineLoad Scheduler::load() const {
  return {.waiting = static_cast<int>(waiting_.size()),
          .running = static_cast<int>(running_.size()),
          .passes = passes_,
          .preemptions = preemptions_,
          .cache_bytes_limit = pool_.limit_bytes(),
          .cache_bytes_used = pool_.used_bytes(),
          .cache_bytes_prefix = prefixes_.bytes(),
          .failure = failure_};
}

}  // namespace stretto
