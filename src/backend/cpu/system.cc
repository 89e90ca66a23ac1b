#include "backend/cpu/system.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace stretto::cpu {
namespace {

// The number that follows the word `after`, or that starts the file. Absent for "max" and for a missing file.
std::optional<double> read_number(const std::string& path, std::string_view after = {}) {
  std::ifstream file(path);
  for (std::string word; word != after && file >> word;) {
  }
  double number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// The folders of this process's control groups and of their ancestors, any of which may set a limit. Version 1 has a
// hierarchy for each controller, and version 2 one for all.
std::vector<std::string> control_groups(const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file("/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    const std::string root = "/sys/fs/cgroup/" + (controllers.empty() ? "" : controller);
    for (; path.find('/') != std::string::npos; path.resize(path.rfind('/'))) folders.push_back(root + path);
    folders.push_back(root);
  }
  return folders;
}

int cores_in_affinity_mask() {
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) {
    std::set<double> cores;  // Each by the number of its first hardware thread.
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &mask)) continue;
      const std::string folder = "/sys/devices/system/cpu/cpu" + std::to_string(cpu);
      cores.insert(read_number(folder + "/topology/thread_siblings_list").value_or(cpu));
    }
    return static_cast<int>(cores.size());
  }
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

// What `ulimit -v` leaves. Threads that start later each reserve a stack and a malloc arena, about 70 MB that they
// hardly touch but that the limit counts, so a share is kept back for them.
double free_address_space() {
  constexpr double kMaxKeptBack = 0x1p30;
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return INFINITY;
  const double used = 1024 * read_number("/proc/self/status", "VmSize:").value_or(0);
  const double left = std::max(static_cast<double>(limit.rlim_cur) - used, 0.0);
  return left - std::min(left / 2, kMaxKeptBack);
}

}  // namespace

int usable_cores() {
  double cores = cores_in_affinity_mask();
  for (const std::string& group : control_groups("cpu")) {
    double quota = 0;
    double period = 0;
    if (!(std::ifstream(group + "/cpu.max") >> quota >> period)) {
      quota = read_number(group + "/cpu.cfs_quota_us").value_or(0);
      period = read_number(group + "/cpu.cfs_period_us").value_or(0);
    }
    if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
  }
  return std::max(1, static_cast<int>(cores));
}

size_t available_memory() {
  struct Names {
    const char* limit;
    const char* usage;
    const char* file_cache[2];
  };
  constexpr Names kLimits[] = {
      {"/memory.max", "/memory.current", {"active_file", "inactive_file"}},
      {"/memory.high", "/memory.current", {"active_file", "inactive_file"}},
      {"/memory.limit_in_bytes", "/memory.usage_in_bytes", {"total_active_file", "total_inactive_file"}}};

  double bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  if (const auto kibibytes = read_number("/proc/meminfo", "MemAvailable:")) bytes = *kibibytes * 1024;
  for (const std::string& group : control_groups("memory")) {
    for (const Names& names : kLimits) {
      const std::optional<double> limit = read_number(group + names.limit);
      if (!limit) continue;
      double left = *limit - read_number(group + names.usage).value_or(0);
      for (const char* name : names.file_cache) left += read_number(group + "/memory.stat", name).value_or(0);
      bytes = std::min(bytes, std::max(left, 0.0));
    }
  }
  return static_cast<size_t>(std::min(bytes, free_address_space()));
}

}  // namespace stretto::cpu
