#include "backend/cpu/kernels.h"

// clang-format off
#include "backend/cpu/simd/targets.h"
#include <hwy/highway.h>
// clang-format on

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"

namespace stretto {
namespace cpu {

#define STRETTO_DECLARE_INSTALLERS(target, space) \
  namespace space {                               \
  void install_affine_matmul(Kernels& kernels);   \
  void install_elementwise(Kernels& kernels);     \
  void install_float_matmul(Kernels& kernels);    \
  void install_pack_weights(Kernels& kernels);    \
  void install_sequence(Kernels& kernels);        \
  }
HWY_VISIT_TARGETS(STRETTO_DECLARE_INSTALLERS)

Kernels select_kernels(std::string_view target) {
  const std::vector<std::string> names = cpu_simd_targets();
  if (names.empty()) fail("this processor lacks AVX2; build again with STRETTO_CPU_TARGETS=default");
  if (target.empty()) target = names.front();

  Kernels kernels;
#define STRETTO_INSTALL(bit, space)                                               \
  if ((hwy::SupportedTargets() & (bit)) != 0 && target == hwy::TargetName(bit)) { \
    kernels.name = hwy::TargetName(bit);                                          \
    space::install_affine_matmul(kernels);                                        \
    space::install_elementwise(kernels);                                          \
    space::install_float_matmul(kernels);                                         \
    space::install_pack_weights(kernels);                                         \
    space::install_sequence(kernels);                                             \
  }
  HWY_VISIT_TARGETS(STRETTO_INSTALL)
  if (kernels.name == nullptr) reject("no SIMD target '{}' here; expected {}", target, join(names, ", "));
  return kernels;
}

}  // namespace cpu

std::vector<std::string> cpu_simd_targets() {
  std::vector<std::string> names;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

}  // namespace stretto
