#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace stretto::cuda {

struct Launch {
  const char* name = nullptr;
  const void* kernel = nullptr;
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  int first_argument = 0;
};

// Kernel launches as plain data, so that two passes can be compared.
class LaunchList {
 public:
  void add(Launch launch) {
    launch.first_argument = static_cast<int>(argument_offsets_.size());
    launches_.push_back(launch);
    append(launch);
  }

  template <class T>
  void add_argument(T& argument) {
    argument_offsets_.push_back(bytes_.size());
    append(argument);
  }

  // Lets a later op tell the last launch what follows it, by overwriting the start of its first argument.
  void mark_last() { marked_ = argument_offsets_[launches_.back().first_argument]; }

  template <class T>
  void amend_marked(const T& head) {
    static_assert(std::has_unique_object_representations_v<T>);
    if (marked_) std::memcpy(&bytes_[*std::exchange(marked_, std::nullopt)], &head, sizeof(T));
  }

  const std::vector<Launch>& launches() const { return launches_; }
  const std::string& bytes() const { return bytes_; }  // Equal for lists that do the same.

  // Every launch's arguments in turn, as the runtime takes them.
  void point_at_arguments(std::vector<void*>& pointers) {
    pointers.clear();
    for (const size_t offset : argument_offsets_) pointers.push_back(bytes_.data() + offset);
  }

  void clear() noexcept {
    launches_.clear();
    argument_offsets_.clear();
    bytes_.clear();
    marked_.reset();
  }

 private:
  template <class T>
  void append(T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
#if !defined(__clang__) && !defined(__CUDA_ARCH__)
    __builtin_clear_padding(&value);  // Stray padding would make equal lists differ, which costs time only.
#endif
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(T));
  }

  std::vector<Launch> launches_;
  std::vector<size_t> argument_offsets_;
  std::string bytes_;
  std::optional<size_t> marked_;
};

}  // namespace stretto::cuda
