#include "backend/devices.h"

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#ifdef STRETTO_CUDA
#include "backend/cuda/cuda_backend.h"
#endif

namespace stretto {

std::unique_ptr<Backend> open_backend(std::string_view device, const BackendOptions& options) {
  if (device != "auto" && device != "cpu" && device != "cuda") {
    reject("unknown device '{}'; expected auto, cpu or cuda", device);
  }
#ifdef STRETTO_CUDA
  if (device == "cuda" || (device == "auto" && cuda_available())) return make_cuda_backend(options);
#else
  if (device == "cuda") fail("this build has no CUDA back end; build again with nvcc on the PATH");
#endif
  return make_cpu_backend(options);
}

}  // namespace stretto
