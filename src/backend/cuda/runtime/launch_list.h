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
  int cluster_blocks = 1;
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

  // The only argument of the last launch, if that is of `kernel`. An op may add its own work to it.
  template <class T>
  std::optional<T> last_argument(void (*kernel)(T)) const {
    if (launches_.empty() || launches_.back().kernel != reinterpret_cast<const void*>(kernel)) return std::nullopt;
    T argument;
    std::memcpy(&argument, &bytes_[argument_offsets_.back()], sizeof(T));
    return argument;
  }

  template <class T>
  void replace_last_argument(T& argument) {
    bytes_.resize(argument_offsets_.back());
    append(argument);
  }

  void remove_last() {
    const int first = launches_.back().first_argument;
    bytes_.resize(argument_offsets_[first] - sizeof(Launch));
    argument_offsets_.resize(first);
    launches_.pop_back();
  }

  // Notes the place of a member of the last argument that only a later op can fill in, as a matmul tells the one before
  // it which weights to prefetch. Only the latest such blank is kept.
  void leave_blank(size_t member_offset) { blank_ = argument_offsets_.back() + member_offset; }

  template <class T>
  void fill_blank(const T& value) {
    static_assert(std::has_unique_object_representations_v<T>);
    if (blank_ > 0) std::memcpy(&bytes_[std::exchange(blank_, 0)], &value, sizeof(T));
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
    blank_ = 0;
  }

 private:
  template <class T>
  void append(T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
#if !defined(__clang__) && !defined(__CUDA_ARCH__)
    // Stray padding would make equal lists differ, which costs time only. GCC 12 clears the wrong bytes after an array
    // of padded structs, so such an array must come last.
    __builtin_clear_padding(&value);
#endif
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(T));
  }

  std::vector<Launch> launches_;
  std::vector<size_t> argument_offsets_;
  std::string bytes_;
  size_t blank_ = 0;
};

}  // namespace stretto::cuda
