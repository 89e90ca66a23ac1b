#include "backend/cuda/runtime/queue.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backend/cuda/runtime/launcher.h"
#include "backend/cuda/runtime/ptx.cuh"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr size_t kFirstStagingBytes = 1 << 20;
constexpr size_t kFirstWorkspaceBytes = 16 << 20;
constexpr size_t kCounterBytes = (kCounters + kMaxExperts) * sizeof(int);
constexpr int kPublishThreads = 256;
constexpr size_t kEarlyLaunches = 16;  // Two to four layers.

// Writing straight to the host saves the wait for a copy engine.
__global__ void publish_kernel(const uint32_t* scores, uint32_t* host, int words) {
  begin_kernel();
  const int index = blockIdx.x * kPublishThreads + threadIdx.x;
  if (index < words) host[index] = scores[index];
}

}  // namespace

Queue::Queue(Device device, bool profile)
    : device_(std::move(device)),
      launcher_(std::make_unique<Launcher>(device_, profile)),
      staging_(kFirstStagingBytes, true),
      workspace_(kFirstWorkspaceBytes, false),
      counters_(allocate_device(kCounterBytes)),
      scores_(allocate_device(kMaxScores * sizeof(Score))),
      host_scores_(allocate_pinned(kMaxScores * sizeof(Score))) {
  check(cudaMemsetAsync(counters(), 0, kCounterBytes, stream()), "clear memory");
}

Queue::~Queue() = default;

cudaStream_t Queue::stream() const { return launcher_->stream(); }

Arena::Block Queue::take_input_memory(size_t bytes) { return staging_.take(std::bit_ceil(bytes)); }

Score* Queue::claim_scores(int first, int count) {
  if (first + count > kMaxScores) reject("a pass wants {} scores; the GPU holds {}", first + count, kMaxScores);
  score_count_ = std::max(score_count_, first + count);
  return reinterpret_cast<Score*>(scores_.get()) + first;
}

void Queue::start_early() {
  if (!running_ && launches_.launches().size() >= kEarlyLaunches) start_recorded();
}

void Queue::submit() {
  if (const int words = static_cast<int>(score_count_ * sizeof(Score) / sizeof(uint32_t)); words > 0) {
    launch("publish scores", publish_kernel, ceil_div(words, kPublishThreads), kPublishThreads, 0,
           reinterpret_cast<const uint32_t*>(scores_.get()), reinterpret_cast<uint32_t*>(host_scores_.get()), words);
  }
  start_recorded();
}

void Queue::start_recorded() {
  running_ = true;
  try {
    staging_.upload(stream());
    launcher_->submit(launches_);
  } catch (...) {
    recover();
    throw;
  }
  launches_.clear();
}

std::span<const Score> Queue::wait() {
  const std::span results(reinterpret_cast<const Score*>(host_scores_.get()), score_count_);
  // This spins, unless the process has asked CUDA not to.
  if (const cudaError_t status = cudaStreamSynchronize(stream()); status != cudaSuccess) {
    recover();
    check(status, "run a pass");
  }
  running_ = false;
  abandon();
  return results;
}

// After a failure half an op may have run, and left counters that are not zero.
void Queue::recover() noexcept {
  cudaMemsetAsync(counters(), 0, kCounterBytes, stream());
  abandon();
}

void Queue::abandon() noexcept {
  if (std::exchange(running_, false)) cudaStreamSynchronize(stream());  // The device may still use the arenas.
  launches_.clear();
  staging_.reset();
  workspace_.reset();
  score_count_ = 0;
}

}  // namespace stretto::cuda
