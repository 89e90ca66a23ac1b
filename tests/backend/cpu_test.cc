#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <thread>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/memory.h"
#include "backend/cpu/system.h"
#include "backend/cpu/thread_pool.h"
#include "base/error.h"

namespace stretto::cpu {
namespace {

constexpr int64_t kMuchWork = int64_t{1} << 40;

TEST(CpuThreadPool, RunsEachTaskOnceWithMoreThreadsThanCores) {
  ThreadPool pool(2 * usable_cores() + 3);
  for (int job = 0; job < 500; ++job) {
    std::vector<int> runs(job % 37);
    pool.run(job % 37, kMuchWork, [&](int task, int) { ++runs[task]; });
    ASSERT_EQ(runs, std::vector<int>(job % 37, 1));
  }
}

TEST(CpuThreadPool, WakesSleepingWorkers) {
  ThreadPool pool(3);
  for (int round = 0; round < 2; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::atomic<int> arrived = 0;
    std::vector<int> tasks_of_thread(3);
    pool.run(3, kMuchWork, [&](int, int thread) {
      ++tasks_of_thread[thread];
      ++arrived;
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
      while (arrived < 3 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    });
    EXPECT_EQ(tasks_of_thread, std::vector<int>(3, 1));
  }
}

TEST(CpuThreadPool, KeepsLittleWorkOnTheCaller) {
  ThreadPool pool(3);
  pool.run(8, 100, [](int, int thread) {
    EXPECT_EQ(thread, 0);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
}

TEST(CpuThreadPool, PassesOnAnExceptionAndCarriesOn) {
  ThreadPool pool(3);
  const auto fail_once = [](int task, int) {
    if (task == 7) throw std::range_error("task 7");
  };
  EXPECT_THROW(pool.run(9, kMuchWork, fail_once), std::range_error);
  std::atomic<int> runs = 0;
  pool.run(9, kMuchWork, [&](int, int) { ++runs; });
  EXPECT_EQ(runs, 9);
}

TEST(CpuMemory, ArenaStartsOverOnlyWhenNoPieceIsHeld) {
  Arena arena;
  auto first = arena.take(1);
  const std::byte* start = first.get();
  arena.rewind();
  EXPECT_EQ(arena.take(1).get(), start + kAlignment);
  first.reset();
  arena.rewind();
  EXPECT_EQ(arena.take(1).get(), start);
}

TEST(CpuMemory, RunningOutIsAnError) {
  EXPECT_THROW(allocate_lazily(size_t{1} << 60), Error);
  EXPECT_THROW(allocate_lazily(SIZE_MAX), Error);
  EXPECT_THROW(Arena().take(2 * available_memory()), Error);
}

TEST(CpuMemory, CountsTheLimitOnAddressSpace) {
  constexpr size_t kRoom = size_t{256} << 20;
  size_t pages_in_use = 0;
  if (!(std::ifstream("/proc/self/statm") >> pages_in_use)) GTEST_SKIP() << "the system does not say what is in use";
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_AS, &before), 0);
  const rlimit tight{pages_in_use * sysconf(_SC_PAGESIZE) + kRoom, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &tight), 0);
  const size_t available = available_memory();
  setrlimit(RLIMIT_AS, &before);
  EXPECT_LT(available, kRoom);
  EXPECT_GT(available, kRoom / 4);
}

TEST(CpuBackend, RefusesWhatItCannotRun) {
  EXPECT_THROW(make_cpu_backend({-1}), Error);
  EXPECT_THROW(make_cpu_backend({1'000'000}), Error);
  EXPECT_THROW(make_cpu_backend({1}, "MMX"), Error);
  EXPECT_THROW(make_cpu_backend({.kv_cache = KvFormat::kBf16}), Error);
  EXPECT_THROW(make_cpu_backend({.kv_cache = KvFormat::kFp8}), Error);
  EXPECT_THROW(make_cpu_backend({.fp8_activations = true}), Error);
  for (const WeightFormat format : {WeightFormat::kAffine4, WeightFormat::kFp8}) {
    const WeightView odd_groups{.format = format, .rows = 1, .cols = 96, .group_size = 24};
    EXPECT_THROW(make_cpu_backend({1})->load(MatrixSource{{odd_groups}}), Error);
  }
}

TEST(CpuBackend, HalvesTheCacheBesideQuantizedWeightsOrWhenAsked) {
  const auto bytes_per_number = [](KvFormat format, bool quantized) {
    return make_cpu_backend({1, format, quantized})->page_layer_bytes({4, 1, 64}) / (2 * 64 * kPageSlots);
  };
  EXPECT_EQ(bytes_per_number(KvFormat::kAuto, false), 4U);
  EXPECT_EQ(bytes_per_number(KvFormat::kAuto, true), 2U);
  EXPECT_EQ(bytes_per_number(KvFormat::kF16, false), 2U);
  EXPECT_EQ(bytes_per_number(KvFormat::kF32, true), 4U);
}

}  // namespace
}  // namespace stretto::cpu
