#include "engine/scheduler.h"

#include <algorithm>

#include "base/error.h"

namespace stretto {
namespace {

// Bounds a pass's activations and scores, however many requests may run at once.
constexpr int kMaxBlockRows = 8192;

}  // namespace

Scheduler::Scheduler(LoadedModel& model, const SchedulerOptions& options)
    : options_(options),
      prefill_rows_(model.memory.prefill_rows),
      pool_(*model.backend, model.memory.cache_bytes),
      context_{*model.target, model.drafter.get(), pool_, costs_},
      runner_(*model.backend) {}

void Scheduler::step() {
  drop_cancelled();
  admit();
  begin_costing();
  run(Phase::kDrafter);
  // Now a drafter's cache has caught up with a prefill, and no sliding page of the last chunk is gone yet.
  for (Running& entry : running_) store_snapshots(entry);
  run(Phase::kTarget);
}

void Scheduler::drop_cancelled() {
  for (Running& entry : running_) {
    if (entry.job->cancelled) end(entry, nullptr);
  }
  running_.remove_if([](const Running& entry) { return !entry.decoder; });
  std::erase_if(waiting_, [](const std::shared_ptr<Job>& job) {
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

size_t Scheduler::expected_bytes(const Job& job) const {
  constexpr int kTokensAhead = 256;
  const int tokens = job.sequence.size() + std::min(job.sequence.remaining(), kTokensAhead);
  const Settings& settings = job.sequence.settings();
  return context_.target.cache_layout().bytes(tokens) +
         settings.method->extra_bytes(settings, context_, tokens, prefill_rows_);
}

// A request is admitted only when there are prefill rows to spare. It loses nothing by waiting, and may then find its
// prefix in the cache.
void Scheduler::admit() {
  if (waiting_.empty()) return;
  const auto tokens_to_prefill = [](const Running& entry) {
    return entry.decoder && entry.decoder->prefilling()
               ? entry.job->sequence.size() - entry.decoder->caches.target.length()
               : 0;
  };
  const auto width = [this](const Job& job) {
    return job.sequence.settings().method->rows_per_pass(job.sequence.settings(), context_.target.traits());
  };
  int rows = 0;
  int widths = 0;
  size_t bytes = 0;
  for (const Running& entry : running_) {
    rows += tokens_to_prefill(entry);
    widths += width(*entry.job);
    bytes += expected_bytes(*entry.job);
  }
  if (running_.empty()) short_of_memory_ = false;
  while (!waiting_.empty() && !short_of_memory_ && std::ssize(running_) < options_.parallel && rows < prefill_rows_) {
    bytes += expected_bytes(*waiting_.front());
    widths += width(*waiting_.front());
    if ((bytes > pool_.limit_bytes() || widths > kMaxBlockRows) && !running_.empty()) break;
    Running& entry = running_.emplace_back(Running{std::move(waiting_.front())});
    waiting_.pop_front();
    try {
      start(entry);
      rows += tokens_to_prefill(entry);
    } catch (...) {
      end(entry, std::current_exception());
      running_.pop_back();
    }
  }
}

void Scheduler::start(Running& entry) {
  Job& job = *entry.job;
  const bool first_time = !job.admitted;
  if (first_time) job.admitted = Clock::now();
  entry.decoder = job.start(context_);
  if (!options_.prefix_cache) return;

  Caches& caches = entry.decoder->caches;
  const PrefixKey key = job.sequence.key();
  int shared_length = 0;
  try {
    if (job.sequence.prompt_scored() >= job.sequence.prompt_scoring_end())
      shared_length = prefix_cache_.restore(key, caches);
  } catch (const CacheFull&) {
    // No room for a copy of the recurrent state: it starts from nothing, and planning makes room.
  }
  if (!job.prefilled) job.cached_tokens = std::min(caches.target.length(), job.sequence.prompt_size());

  // Two tokens must follow a snapshot: one for the cache's key, and one so that the drafter is still prefilling.
  const int last = job.sequence.size() - 2;
  for (const int limit : {std::min(shared_length, job.stable_length - 1), job.stable_length - 1}) {
    const int length = shareable_length(key.images, std::min(limit, last));
    if (length > caches.target.length()) entry.snapshots.push_back(length);
  }
  if (context_.target.cache_layout().state_bytes > 0) entry.decoder->pauses = entry.snapshots;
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

void Scheduler::run(Phase phase) {
  const Clock::time_point started = Clock::now();
  planned_.clear();
  plans_.clear();
  int rows = 0;
  int other_rows = 0;
  int prefill_rows = 0;
  int scores = 0;
  for (Running& entry : running_) {
    plan(entry, phase, std::max(0, prefill_rows_ - prefill_rows));
    if (!entry.decoder || entry.plan.empty()) continue;
    planned_.push_back(&entry);
    plans_.push_back(&entry.plan);
    const int count = static_cast<int>(entry.plan.rows().size());
    rows += count;
    scores += static_cast<int>(entry.plan.requests().size());
    if (entry.decoder->prefilling()) {
      prefill_rows += count;
    } else if (!entry.decoder->uses_cost_model()) {
      other_rows += count;
    }
  }

  if (!plans_.empty()) {
    try {
      runner_.submit(plans_);
      runner_.wait();
    } catch (...) {
      for (Running* entry : planned_) end(*entry, std::current_exception());
      planned_.clear();
    }
  }
  if (!planned_.empty() && prefill_rows == 0) {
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
    if (options_.prefix_cache) catch_drafter_up(*entry);
    end(*entry, nullptr);
  }
  running_.remove_if([](const Running& entry) { return !entry.decoder; });
}

void Scheduler::plan(Running& entry, Phase phase, int prefill_rows) {
  while (entry.decoder) {
    try {
      entry.plan.clear();
      if (phase == Phase::kDrafter) {
        entry.decoder->plan_drafter(entry.plan);
      } else {
        entry.decoder->images.encode(entry.decoder->caches.target.length(), prefill_rows);
        entry.decoder->plan(entry.plan, prefill_rows);
      }
      entry.plan.reserve_slots();
      return;
    } catch (const CacheFull&) {
      if (!make_room()) end(entry, std::current_exception());
    } catch (...) {
      end(entry, std::current_exception());
    }
  }
}

// Requests are planned from the oldest on, so the one that is preempted is not in this pass yet. It may be the one that
// needs the room, unless that is the only one.
bool Scheduler::make_room() {
  if (prefix_cache_.evict()) return true;
  const auto alive = [](const Running& entry) { return entry.decoder != nullptr; };
  if (std::ranges::count_if(running_, alive) < 2) return false;
  Running& youngest = *std::find_if(running_.rbegin(), running_.rend(), alive);
  youngest.decoder = nullptr;
  waiting_.push_front(youngest.job);
  short_of_memory_ = true;
  ++preemptions_;
  return true;
}

void Scheduler::take(Running& entry, std::span<const Score> scores, Phase phase) {
  Job& job = *entry.job;
  try {
    if (phase == Phase::kTarget && std::ranges::count(scores, kNoToken, &Score::token) > 0) {
      fail("the model gave no usable token: its logits are not numbers");
    }
    if (phase == Phase::kTarget) {
      job.sequence.counters.passes += entry.plan.segments().back().pass_index + 1;
      if (job.prefilled) job.sequence.counters.decode_passes += entry.plan.segments().back().pass_index + 1;
    }
    job.peak_cache_bytes = std::max(job.peak_cache_bytes, pool_.used_bytes());
    entry.decoder->take(entry.decoder->take_prompt_scores(scores));
    if (!job.prefilled && !entry.decoder->prefilling()) job.prefilled = Clock::now();
    job.on_pass();
  } catch (...) {
    end(entry, std::current_exception());
  }
}

// A prefix is stored only as far as the drafter has read too, and a finished request's may lag by some pages.
void Scheduler::catch_drafter_up(Running& entry) {
  const Caches& caches = entry.decoder->caches;
  if (!caches.drafter || caches.drafter->length() / kPageSlots == caches.target.length() / kPageSlots) return;
  try {
    entry.plan.clear();
    entry.decoder->plan_drafter(entry.plan);
    entry.plan.reserve_slots();
    const Plan* plan = &entry.plan;
    runner_.submit({&plan, 1});
    runner_.wait();
    entry.decoder->take(runner_.scores(0));
  } catch (const Error&) {
    // The reply is complete, and only a shorter prefix gets stored.
  }
}

void Scheduler::store_snapshots(Running& entry) {
  Caches& caches = entry.decoder->caches;
  const int length = caches.drafter ? caches.drafter->length() : caches.target.length();
  for (; !entry.snapshots.empty() && entry.snapshots.front() <= length;
       entry.snapshots.erase(entry.snapshots.begin())) {
    store(entry, entry.snapshots.front());
  }
  caches.target.trim();
  if (caches.drafter) caches.drafter->trim();
}

// The prefix cache may fill half of the pool, so that memory stays near what requests need.
void Scheduler::store(const Running& entry, int limit) {
  const size_t half = pool_.limit_bytes() / 2;
  while (pool_.used_bytes() > half && prefix_cache_.bytes() > half) prefix_cache_.evict();
  prefix_cache_.store(entry.job->sequence.key(), entry.decoder->caches, limit);
}

void Scheduler::end(Running& entry, const std::exception_ptr& error) {
  if (options_.prefix_cache && !error) {
    for (const int length : entry.snapshots) store(entry, length);
    store(entry, entry.job->sequence.size());
  }
  entry.decoder = nullptr;
  short_of_memory_ = false;
  entry.job->on_end(error);
}

EngineLoad Scheduler::load() const {
  return {.waiting = static_cast<int>(waiting_.size()),
          .running = static_cast<int>(running_.size()),
          .passes = passes_,
          .preemptions = preemptions_,
          .cache_bytes_limit = pool_.limit_bytes(),
          .cache_bytes_used = pool_.used_bytes()};
}

}  // namespace stretto
