// A finished request's statistics, and its result as JSON.
#pragma once

#include <map>
#include <string>

#include "engine/job.h"
#include "engine/request/request.h"
#include "stretto/result.h"

namespace stretto {

// `memory_bytes` is the most that the engine held while the job ran.
Statistics collect_statistics(const Job& job, const TargetTraits& target, size_t memory_bytes);

std::string result_json(const Result& result, const Request& request);

}  // namespace stretto
