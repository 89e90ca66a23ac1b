#include "backend/cpu/kernels.h"

#include <algorithm>

// clang-format off
#include "backend/cpu/simd/targets.h"
#include <hwy/highway.h>
// clang-format on

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"

#if HWY_ARCH_ARM_A64 && HWY_OS_LINUX
#include <sys/auxv.h>
#endif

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
  if (names.empty()) fail("this build has no kernels for this processor; build again with STRETTO_CPU_TARGETS=default");
  if (target.empty()) target = names.front();
  if (std::ranges::count(names, target) == 0)
    reject("no SIMD target '{}' here; expected {}", target, join(names, ", "));

  Kernels kernels;
#define STRETTO_INSTALL(bit, space)        \
  if (target == hwy::TargetName(bit)) {    \
    kernels.name = hwy::TargetName(bit);   \
    space::install_affine_matmul(kernels); \
    space::install_elementwise(kernels);   \
    space::install_float_matmul(kernels);  \
    space::install_pack_weights(kernels);  \
    space::install_sequence(kernels);      \
  }
  HWY_VISIT_TARGETS(STRETTO_INSTALL)
  return kernels;
}

}  // namespace cpu

std::vector<std::string> cpu_simd_targets() {
  std::vector<std::string> names;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
#if HWY_ARCH_ARM_A64 && HWY_OS_LINUX  // All of Apple's processors have dot products.
    if (target == HWY_NEON && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) == 0) continue;
#endif
    names.emplace_back(hwy::TargetName(target));
  }
  return names;
}

}  // namespace stretto
