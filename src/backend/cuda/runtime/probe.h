// What can only be learnt from the GPU itself.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/runtime/device.h"

namespace stretto::cuda {

// Describes the current GPU, or throws an Error that says why it cannot be used. `portable` hides what sm_80 lacks.
Device find_device(bool portable);

double measure_read_bandwidth(const Device& device, cudaStream_t stream);

}  // namespace stretto::cuda
