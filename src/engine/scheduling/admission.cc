// The part of the scheduler that chooses which waiting requests start.

#include <algorithm>

#include "engine/scheduler.h"

namespace stretto {
namespace {

// Bounds a pass's activations and scores, however many requests may run at once.
constexpr int kMaxPassRows = 8192;

// A request that does not fit in memory yet lets this many later ones pass, and then holds its place.
constexpr int kMaxOvertakes = 32;

}  // namespace

size_t Scheduler::expected_bytes(const Job& job) const {
  constexpr int kTokensAhead = 256;
  const int tokens = job.sequence.size() + std::min(job.sequence.remaining(), kTokensAhead);
  const Settings& settings = job.sequence.settings();
  return context_.target.cache_layout().bytes(tokens) +
         settings.method->extra_bytes(settings, context_, tokens, prefill_limits_.rows);
}

// Slots are shared between calls, not between their choices: the call that holds the fewest goes first, and among
// equals the one that has waited longest.
void Scheduler::admit() {
  if (waiting_.empty()) return;
  const auto rows_of = [this](const Job& job) {
    return job.sequence.settings().method->rows_per_pass(job.sequence.settings(), context_.target.traits());
  };
  std::map<uint64_t, int> slots_by_call;
  for (const Running& entry : running_) slots_by_call[entry.job->group] += entry.job->group != 0;
  const auto slots_of = [&](const std::shared_ptr<Job>& job) {
    const auto found = slots_by_call.find(job->group);
    return found == slots_by_call.end() ? 0 : found->second;
  };

  std::list<std::shared_ptr<Job>> candidates;
  candidates.swap(waiting_);
  std::list<std::shared_ptr<Job>> passed;
  std::vector<Job*> too_large;
  while (!candidates.empty()) {
    const auto next = std::ranges::min_element(candidates, {}, slots_of);
    Job& job = **next;
    int rows = rows_of(job);
    size_t bytes = expected_bytes(job);
    for (const Running& entry : running_) {
      rows += rows_of(*entry.job);
      bytes += expected_bytes(*entry.job);
    }
    const bool has_slot = std::ssize(running_) < slots_ && (rows <= kMaxPassRows || running_.empty());
    if (!has_slot || (bytes > pool_.limit_bytes() && !running_.empty())) {
      if (take_slot_from_larger_call(job, slots_by_call)) continue;
      if (!has_slot || job.overtaken >= kMaxOvertakes || too_large.size() >= kMaxOvertakes) break;
      too_large.push_back(&job);
      passed.splice(passed.end(), candidates, next);
    } else if (waits_for_prefix(job)) {
      passed.splice(passed.end(), candidates, next);
    } else {
      for (Job* earlier : too_large) ++earlier->overtaken;
      slots_by_call[job.group] += job.group != 0;
      start(std::move(*next));
      candidates.erase(next);
      if (std::ranges::any_of(too_large, [](const Job* earlier) { return earlier->overtaken >= kMaxOvertakes; })) break;
    }
  }
  waiting_.splice(waiting_.end(), passed);
  waiting_.splice(waiting_.end(), candidates);
}

// Requests that begin alike, such as the choices of one call, prefill what they share only once.
bool Scheduler::waits_for_prefix(const Job& job) {
  return std::ranges::any_of(running_, [&](Running& entry) {
    return prefixes_.should_wait_for(job, *entry.job, *entry.decoder, entry.snapshots);
  });
}

// The choice that gives way leaves its KV in the prefix cache, and so loses little. It must leave its call with no
// fewer slots than the other then has, or the two would trade a slot back and forth.
bool Scheduler::take_slot_from_larger_call(const Job& job, std::map<uint64_t, int>& slots_by_call) {
  const auto slots_of = [&](const Running& entry) { return slots_by_call[entry.job->group]; };
  const auto victim = std::ranges::max_element(running_.rbegin(), running_.rend(), {}, slots_of);
  if (victim == running_.rend() || slots_of(*victim) < slots_by_call[job.group] + 2) return false;
  --slots_by_call[victim->job->group];
  prefixes_.store_all(*victim->job, *victim->decoder);
  preempt(*victim);
  remove_stopped();
  return true;
}

void Scheduler::start(std::shared_ptr<Job> job) {
  Running& entry = running_.emplace_back(Running{std::move(job)});
  try {
    if (!entry.job->admitted) entry.job->admitted = Clock::now();
    entry.decoder = entry.job->start(context_);
    entry.snapshots = prefixes_.restore(*entry.job, *entry.decoder);
    if (!entry.job->prefilled) {
      entry.job->cached_tokens = std::min(entry.decoder->caches.target.length(), entry.job->sequence.prompt_size());
      if (!entry.decoder->prefilling()) entry.job->prefilled = Clock::now();
    }
  } catch (...) {
    end(entry, std::current_exception());
    running_.pop_back();
  }
}

}  // namespace stretto
