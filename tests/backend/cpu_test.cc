#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <cstdint>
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

TEST(CpuBackend, RefusesWhatItCannotRun) {
  EXPECT_THROW(make_cpu_backend({-1}), Error);
  EXPECT_THROW(make_cpu_backend({1'000'000}), Error);
  EXPECT_THROW(make_cpu_backend({1}, "MMX"), Error);
  const WeightView odd_groups{.format = WeightFormat::kAffine4, .rows = 1, .cols = 96, .group_size = 48};
  EXPECT_THROW(make_cpu_backend({1})->load(MatrixSource{{odd_groups}}), Error);
}

}  // namespace
}  // namespace stretto::cpu
