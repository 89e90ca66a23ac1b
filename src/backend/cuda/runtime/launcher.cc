#include "backend/cuda/runtime/launcher.h"

#include <algorithm>
#include <cstdio>
#include <functional>

#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr size_t kMaxGraphs = 256;  // Most passes have two.

// Making a graph costs several passes' worth of launches, so a list must have come this often among the recent ones.
constexpr int kSightingsForGraph = 3;
constexpr size_t kRecentLists = 512;

cudaStream_t make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return stream;
}

}  // namespace

Launcher::Launcher(const Device& device, bool profile)
    : shared_bytes_(device.shared_bytes),
      overlap_(device.hopper),
      profile_(profile),
      stream_(make_stream(), cudaStreamDestroy) {}

Launcher::~Launcher() {
  for (const auto& [name, total] : totals_) {
    std::fprintf(stderr, "%-24.*s %8zu launches %10.3f ms %9.2f us each\n", static_cast<int>(name.size()), name.data(),
                 total.launches, total.seconds * 1e3, total.seconds * 1e6 / total.launches);
  }
}

void Launcher::submit(LaunchList& list) {
  if (list.launches().empty()) return;
  const auto known = std::ranges::find(graphs_, list.bytes(), &Graph::list_bytes);
  if (known != graphs_.end()) {
    graphs_.splice(graphs_.begin(), graphs_, known);
    check(cudaGraphLaunch(known->executable.get(), stream()), "launch a graph");
  } else {
    prepare(list);
    if (profile_) return launch_timed(list);
    launch_all(list);
    if (!recurs(list)) return;
    // The graph is for later passes, and the host makes it while the device runs this one.
    graphs_.push_front({list.bytes(), capture(list)});
    if (graphs_.size() > kMaxGraphs) graphs_.pop_back();
  }
}

bool Launcher::recurs(const LaunchList& list) {
  const size_t hash = std::hash<std::string>()(list.bytes());
  if (recent_.size() == kRecentLists) recent_.pop_front();
  recent_.push_back(hash);
  if (std::ranges::count(recent_, hash) < kSightingsForGraph) return false;
  std::erase(recent_, hash);
  return true;
}

void Launcher::prepare(LaunchList& list) {
  list.point_at_arguments(arguments_);
  for (const Launch& launch : list.launches()) {
    if (prepared_.contains(launch.kernel)) continue;
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, launch.kernel), "load a kernel");
    check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_bytes_ - static_cast<int>(attributes.sharedSizeBytes)),
          "give a kernel its shared memory");
    // Kernels share an SM only if they agree on how its cache is divided.
    check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "give a kernel its shared memory");
    prepared_.insert(launch.kernel);
  }
}

void Launcher::launch(const Launch& launch, bool overlap) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(launch.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = launch.grid,
                                  .blockDim = launch.block,
                                  .dynamicSmemBytes = static_cast<size_t>(launch.shared_bytes),
                                  .stream = stream(),
                                  .attrs = attributes,
                                  .numAttrs = count};
  const cudaError_t status = cudaLaunchKernelExC(&config, launch.kernel, arguments_.data() + launch.first_argument);
  if (status != cudaSuccess) check(status, strformat("launch {}", launch.name).c_str());
}

void Launcher::launch_all(const LaunchList& list) {
  // The first kernel waits in full for the copy of the staged memory, so that all may read it at once.
  for (const Launch& next : list.launches()) launch(next, overlap_ && &next != list.launches().data());
}

void Launcher::launch_timed(const LaunchList& list) {
  std::vector<Handle<CUevent_st>> events;
  for (size_t i = 0; i <= list.launches().size(); ++i) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "create an event");
    events.emplace_back(event, cudaEventDestroy);
  }
  for (size_t i = 0; i < events.size(); ++i) {
    if (i > 0) launch(list.launches()[i - 1], false);
    check(cudaEventRecord(events[i].get(), stream()), "record an event");
  }
  check(cudaStreamSynchronize(stream()), "run a pass");
  for (size_t i = 1; i < events.size(); ++i) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, events[i - 1].get(), events[i].get()), "time a kernel");
    Total& total = totals_[list.launches()[i - 1].name];
    total.seconds += milliseconds * 1e-3;
    ++total.launches;
  }
}

Launcher::Handle<CUgraphExec_st> Launcher::capture(const LaunchList& list) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "start a graph");
  try {
    launch_all(list);
  } catch (...) {
    if (cudaStreamEndCapture(stream(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream(), &graph), "record a graph");
  const Handle<CUgraph_st> owner(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph), "make a graph");
  Handle<CUgraphExec_st> result(executable, cudaGraphExecDestroy);
  check(cudaGraphUpload(executable, stream()), "upload a graph");
  return result;
}

}  // namespace stretto::cuda
