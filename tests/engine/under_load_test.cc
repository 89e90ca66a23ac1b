// The scheduler under load: fair, bounded, and exact whatever goes wrong. Everything here is counted, not timed.

#include <random>
#include <thread>
#include <utility>

#include "engine/scheduler_fixture.h"
#include "engine/scheduling/memory_plan.h"
#include "engine/worker.h"

namespace stretto {
namespace {

TEST(PrefillShares, ALonePrefillTakesTheWholePass) {
  const std::vector<PrefillDemand> demands = {{4000, 512}};
  EXPECT_EQ(share_prefill_rows(demands, {512, 32}), std::vector{512});
}

TEST(PrefillShares, TheOldestKeepsHalfAndTheShortestComeNext) {
  const std::vector<PrefillDemand> demands = {{4000, 512}, {3000, 512}, {100, 512}, {200, 512}};
  EXPECT_EQ(share_prefill_rows(demands, {512, 32}), (std::vector{256, 0, 100, 156}));
}

TEST(PrefillShares, AStreamKeepsThePassShort) {
  const std::vector<PrefillDemand> demands = {{0, 1}, {4000, 512}};
  EXPECT_EQ(share_prefill_rows(demands, {512, 32}), (std::vector{0, 33}));
}

TEST(PrefillShares, RowsThatOneCannotUseGoToTheOthers) {
  const std::vector<PrefillDemand> demands = {{4000, 16}, {4000, 512}};
  EXPECT_EQ(share_prefill_rows(demands, {512, 32}), (std::vector{16, 496}));
}

class PrefixCacheTest : public testing::Test {
 protected:
  static std::vector<Token> prompt(int index) {
    std::vector<Token> tokens(3 * kPageSlots + 1, 7);  // The first page and the token after it are the same in all.
    tokens[kPageSlots + 1] = index;
    return tokens;
  }

  void store(const PrefixKey& key) {
    Caches caches{SequenceCache(layout, pool)};
    caches.target.reserve(3 * kPageSlots);
    caches.target.commit(3 * kPageSlots);
    cache.store(key, caches, 3 * kPageSlots);
  }

  int hit(const PrefixKey& key) {
    Caches caches{SequenceCache(layout, pool)};
    cache.restore(key, caches);
    return caches.target.length();
  }

  static constexpr size_t kPageBytes = 256;
  std::unique_ptr<Backend> backend = open_backend("cpu", {.threads = 1});
  CachePool pool{*backend, 64 << 20};
  CacheLayout layout{{{.page_bytes = kPageBytes}}};
  PrefixCache cache;
};

TEST_F(PrefixCacheTest, ALookupCostsTheSameHoweverMuchIsStored) {
  int stored = 0;
  for (const int count : {100, 10'000}) {
    for (; stored < count; ++stored) store({prompt(stored)});
    const uint64_t before = cache.probes();
    for (int index = 0; index < count; ++index) ASSERT_EQ(hit({prompt(index)}), 3 * kPageSlots);
    EXPECT_EQ(cache.probes() - before, 3 * count);
    EXPECT_EQ(cache.bytes(), (1 + 2 * count) * kPageBytes);
    EXPECT_EQ(pool.used_bytes(), cache.bytes());
  }
}

TEST_F(PrefixCacheTest, EvictsTheEndsOfTheOldestFirst) {
  for (const int index : {0, 1}) store({prompt(index)});
  hit({prompt(0)});
  for (int page = 0; page < 3; ++page) ASSERT_TRUE(cache.evict());
  EXPECT_EQ(hit({prompt(1)}), kPageSlots);
  EXPECT_EQ(hit({prompt(0)}), 2 * kPageSlots);
  while (cache.evict()) {
  }
  EXPECT_EQ(pool.used_bytes() + cache.bytes() + cache.host_bytes(), 0);
}

TEST_F(PrefixCacheTest, SaltsAndImagesKeepPrefixesApart) {
  const std::vector<Token> tokens = prompt(0);
  const std::vector<ImageKey> one = {{40, 70, 1}};
  const std::vector<ImageKey> other = {{40, 70, 2}};
  store({tokens, one, 5});
  EXPECT_EQ(hit({tokens, one, 5}), 3 * kPageSlots);
  EXPECT_EQ(hit({tokens, other, 5}), kPageSlots);
  EXPECT_EQ(hit({tokens, one, 6}), 0);
  EXPECT_EQ(hit({tokens, one}), 0);
}

using FairnessTest = SchedulerTest;

TEST_P(FairnessTest, AShortRequestOvertakesALongPromptWithinTwoChunks) {
  Scheduler scheduler(model, {.parallel = 8});
  const auto heavy = job(0, 3 * model.memory.prefill_rows + 1, 1);
  const auto light = job(1, 10, 16, 0, /*drafts=*/false);
  scheduler.add(heavy);
  scheduler.step();
  scheduler.add(light);
  scheduler.step();
  EXPECT_EQ(light->output.size(), 1) << "its first token should come with the next pass";
  while (light->ends == 0) scheduler.step();
  EXPECT_EQ(heavy->ends, 0) << "two more chunks of the long prompt have run";
  run(scheduler, {});
  EXPECT_EQ(heavy->output, alone(job(0, heavy->sequence.prompt_size(), 1)));
}

TEST_P(FairnessTest, ALongPromptFinishesThoughShortOnesNeverStopComing) {
  Scheduler scheduler(model, {.parallel = 8});
  const auto heavy = job(0, 600, 1);
  scheduler.add(heavy);
  int steps = 0;
  for (; heavy->ends == 0 && steps < 100; ++steps) {
    scheduler.add(job(steps + 1, 30, 1));
    scheduler.step();
  }
  EXPECT_LE(steps, 600 / device->properties().mixed_prefill_rows + 1);
}

TEST_P(FairnessTest, ACallWithManyChoicesGivesUpSlotsAndPrefillsOnce) {
  Scheduler scheduler(model, {.parallel = 4, .prefix_cache = true});
  Jobs choices;
  for (int seed = 0; seed < 12; ++seed) {
    choices.push_back(job(seed, 100, 40, 100, /*drafts=*/false));
    choices.back()->group = 1;
    scheduler.add(choices.back());
  }
  for (int step = 0; step < 10; ++step) scheduler.step();
  ASSERT_EQ(scheduler.load().running, 4);
  const auto light = job(20, 10, 1);
  scheduler.add(light);
  scheduler.step();
  EXPECT_EQ(light->ends, 1);
  run(scheduler, {});
  EXPECT_EQ(scheduler.load().preemptions, 1);
  for (const int seed : {1, 3, 11}) {
    EXPECT_EQ(choices[seed]->cached_tokens, 96);
    EXPECT_EQ(choices[seed]->output, alone(job(seed, 100, 40, 100, /*drafts=*/false)));
  }
}

class PressureTest : public SchedulerTest {
 protected:
  struct Arrival {
    int step;
    int cancel_step;  // -1 for never.
    int seed;
    int prompt_size;
    int max_tokens;
    int shared;
    uint64_t group;
    Output truth;
  };

  std::vector<Arrival> draw_arrivals(std::mt19937& random, int count, int longest) {
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    std::vector<Arrival> arrivals;
    for (int i = 0; i < count; ++i) {
      Arrival& a =
          arrivals.emplace_back(Arrival{below(12), below(4) == 0 ? below(30) : -1, below(1000), 1 + below(longest),
                                        1 + below(longest / 4), below(longest), static_cast<uint64_t>(below(3))});
      a.truth = alone(job(a.seed, a.prompt_size, a.max_tokens, a.shared, /*drafts=*/false));
    }
    return arrivals;
  }

  static void expect_solo_bits(const TestJob& ended, const Arrival& arrival) {
    EXPECT_EQ(ended.ends, 1);
    Output expected = arrival.truth;
    if (ended.cancelled || ended.error) expected.resize(std::min(expected.size(), ended.output.size()));
    EXPECT_EQ(ended.output, expected);
  }

  // Every request must end once, with its solo bits or the first of them, in a bounded number of steps.
  void play(const std::vector<Arrival>& arrivals, const SchedulerOptions& options, bool may_fail = false) {
    constexpr int kMaxSteps = 5000;
    Scheduler scheduler(model, options);
    Jobs jobs;
    for (const Arrival& a : arrivals) {
      jobs.push_back(job(a.seed, a.prompt_size, a.max_tokens, a.shared));
      jobs.back()->group = a.group;
    }
    const auto is_open = [](const auto& job) { return job->ends == 0; };
    for (int step = 0; std::ranges::any_of(jobs, is_open); ++step) {
      ASSERT_LT(step, kMaxSteps) << "a request starves";
      for (size_t i = 0; i < jobs.size(); ++i) {
        if (arrivals[i].step == step) scheduler.add(jobs[i]);
        if (arrivals[i].cancel_step == step) jobs[i]->cancelled = true;
      }
      scheduler.step();
      ASSERT_LE(scheduler.load().running, options.parallel);
    }
    for (size_t i = 0; i < jobs.size(); ++i) {
      SCOPED_TRACE(testing::Message() << "request " << i);
      const TestJob& ended = *jobs[i];
      expect_solo_bits(ended, arrivals[i]);
      try {
        if (ended.error) std::rethrow_exception(ended.error);
      } catch (const Error& error) {
        EXPECT_TRUE(may_fail && std::string_view(error.what()).starts_with("too little memory")) << error.what();
        ++failed_requests;
      }
    }
    EXPECT_TRUE(scheduler.idle());
    EXPECT_EQ(scheduler.load().cache_bytes_used, scheduler.prefix_cache_bytes()) << "a page is lost";
  }

  // The plan for the smallest cache, in steps of an eighth, that holds this context.
  void shrink_cache_to(int context) {
    for (size_t bytes = 100'000;; bytes += bytes / 8) {
      try {
        model.memory = plan_memory(model, {.cache_bytes = bytes}, bytes);
        if (model.memory.max_context >= context) return;
      } catch (const Error&) {
        // Not even a page fits.
      }
    }
  }

  // The release check asks for more.
  static int seeds() {
    const char* count = std::getenv("STRETTO_SCHEDULER_SEEDS");
    return count != nullptr ? std::atoi(count) : 2;
  }

  int failed_requests = 0;
};

TEST_P(PressureTest, ALoneRequestThatFillsTheContextRunsAtTheFirstTry) {
  for (const int context : {64, 700}) {
    shrink_cache_to(context);
    Scheduler scheduler(model, {.prefix_cache = true});
    const auto full = job(0, model.memory.max_context - 16, 16);
    run(scheduler, {full});
    EXPECT_EQ(full->output.size(), 16);
    EXPECT_EQ(scheduler.load().preemptions, 0);
  }
}

TEST_P(PressureTest, RandomArrivalsAndCancellationsInATinyCache) {
  for (int seed = 0; seed < seeds(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    shrink_cache_to(200);
    play(draw_arrivals(random, 10, 160),
         {.parallel = 2 + static_cast<int>(random() % 6), .prefix_cache = seed % 3 != 1});
  }
}

// Here the scheduler has its own thread, as in the engine, so the order of events differs from run to run.
TEST_P(PressureTest, ClientsSubmitAndCancelFromTheirOwnThreads) {
  shrink_cache_to(200);
  for (int seed = 0; seed < seeds() / 2; ++seed) {
    std::mt19937 random(seed);
    const std::vector<Arrival> arrivals = draw_arrivals(random, 6, 120);
    Worker worker(model, {.parallel = 3, .prefix_cache = true}, /*max_queue=*/0);
    std::vector<std::thread> clients;
    clients.reserve(arrivals.size());
    for (const Arrival& a : arrivals) {
      clients.emplace_back([&worker, &a] {
        const auto own = job(a.seed, a.prompt_size, a.max_tokens, a.shared);
        Worker::Places(worker, 1).submit({own});
        if (a.cancel_step >= 0) {
          while (own->ends == 0 && std::cmp_less(worker.load().passes, a.cancel_step)) std::this_thread::yield();
          own->cancelled = true;
        }
        own->ends.wait(0);
        expect_solo_bits(*own, a);
        EXPECT_FALSE(own->error);
      });
    }
    for (std::thread& client : clients) client.join();
  }
}

TEST_P(PressureTest, AnAllocationFailsAtEachPointInTurn) {
  std::mt19937 random(seeds());
  shrink_cache_to(200);
  const SchedulerOptions options{.parallel = 3, .prefix_cache = true};
  std::vector<Arrival> arrivals;
  int points = 0;
  for (int draw = 0; draw < 20 && points <= 3; ++draw) {  // Some draws are too short to allocate much.
    arrivals = draw_arrivals(random, 3, 44);
    for (Arrival& arrival : arrivals) arrival.cancel_step = -1;
    device->allocations = 0;
    play(arrivals, options);
    points = device->allocations;
  }
  ASSERT_GT(points, 3);

  // Two in a row, since the pool itself tries a second time. No request may fail for that.
  for (int point = 0; point < points; ++point) {
    SCOPED_TRACE(testing::Message() << "allocation " << point);
    device->allocations = 0;
    device->first_failure = point;
    device->failures = 2;
    play(arrivals, options);
  }

  // When no memory is to be had at all, each ends with an error that says so.
  device->allocations = device->first_failure = 0;
  device->failures = 1 << 30;
  play(arrivals, options, /*may_fail=*/true);
  EXPECT_EQ(failed_requests, 3);
}

TEST_P(PressureTest, AFailedDeviceEndsEveryRequestAndIsReported) {
  Scheduler scheduler(model, {.parallel = 2, .prefix_cache = true});
  const Jobs jobs = {job(0, 40, 400), job(1, 40, 400), job(2, 40, 400)};
  for (const auto& added : jobs) scheduler.add(added);
  scheduler.step();
  ASSERT_EQ(scheduler.load().failure, "");

  device->broken = true;
  for (int step = 0; step < 2; ++step) scheduler.step();  // One for the running requests, and one for the third.
  EXPECT_TRUE(scheduler.idle());
  for (const auto& ended : jobs) {
    EXPECT_EQ(ended->ends, 1);
    EXPECT_TRUE(ended->error);
  }
  EXPECT_EQ(scheduler.load().failure, "an illegal address");
  EXPECT_EQ(scheduler.load().preemptions, 0);
  EXPECT_EQ(scheduler.load().cache_bytes_used, 0);
}

constexpr std::array<Pair, 3> kOtherMethods = {{{"qwen3", "", DraftKind::kNgram},
                                                {"diffusion-gemma", "", DraftKind::kSelf},
                                                {"llada2", "", DraftKind::kNone, "block_diffusion"}}};

INSTANTIATE_TEST_SUITE_P(, FairnessTest, testing::Values(std::tuple(std::string("cpu"), kPairs[1])), test_name);
INSTANTIATE_TEST_SUITE_P(, PressureTest, on_both_devices(kPairs), test_name);
INSTANTIATE_TEST_SUITE_P(Drafters, PressureTest, on_both_devices(kMoreDrafters), test_name);
INSTANTIATE_TEST_SUITE_P(Others, PressureTest, on_both_devices(kOtherMethods), test_name);

}  // namespace
}  // namespace stretto
