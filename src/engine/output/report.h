// A finished request's statistics, and its result as JSON.
#pragma once

#include <map>
#include <string>

#include "engine/job.h"
#include "engine/request/request.h"
#include "stretto/result.h"

namespace stretto {

std::map<std::string, Statistic> collect_statistics(const Job& job, const Request& request, const TargetTraits& target,
                                                    size_t memory_bytes);

// `id` is the JSON text of the request's id, or empty.
std::string result_json(const Result& result, const Request& request, const std::string& id);

}  // namespace stretto
