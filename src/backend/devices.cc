#include "backend/devices.h"

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/log.h"
#ifdef STRETTO_CUDA
#include "backend/cuda/cuda_backend.h"
#endif

namespace stretto {
namespace {

// Whether the user would expect a GPU to be used: NVIDIA's driver has made its device file, and nobody hid the GPUs.
bool gpu_is_present() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored) &&
         (visible == nullptr || (*visible != '\0' && *visible != '-'));
}

}  // namespace

std::unique_ptr<Backend> open_backend(std::string_view device, const BackendOptions& options) {
  if (device != "auto" && device != "cpu" && device != "cuda") {
    reject("unknown device '{}'; expected auto, cpu or cuda", device);
  }
  if (device == "cpu") return make_cpu_backend(options);
#ifdef STRETTO_CUDA
  const std::optional<std::string> obstacle = why_cuda_is_unusable();
  if (device == "cuda" || !obstacle) return make_cuda_backend(options);
#else
  const std::optional<std::string> obstacle = "this build has no CUDA back end; build again with nvcc on the PATH";
  if (device == "cuda") fail("{}", *obstacle);
#endif
  if (gpu_is_present()) warn_once(strformat("running on the CPU although there is a GPU: {}", *obstacle));
  return make_cpu_backend(options);
}

}  // namespace stretto
