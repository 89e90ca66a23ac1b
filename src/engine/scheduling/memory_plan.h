// How the memory that is left after loading is used.
#pragma once

#include "engine/loaded_model.h"

namespace stretto {

// Whatever its method, a lone request that fills the plan's context fits in the plan's cache. Throws unless the limits
// fit in the `available` bytes that the weights leave free.
MemoryPlan plan_memory(const LoadedModel& model, const MemoryLimits& limits, size_t available);

// How many requests run at once if the user does not say.
int default_parallel(const LoadedModel& model);

}  // namespace stretto
