find_package(hwy REQUIRED)

set(STRETTO_CPU_TARGETS default CACHE STRING "SIMD targets: default, or two (AVX2 and AVX-512 with VNNI) to build faster")
if(NOT STRETTO_CPU_TARGETS MATCHES "^(default|two)$")
  message(FATAL_ERROR "STRETTO_CPU_TARGETS is '${STRETTO_CPU_TARGETS}'; expected default or two")
endif()

stretto_layer(cpu
  LINKS stretto_base
  PRIVATE_LINKS hwy::hwy)
if(STRETTO_CPU_TARGETS STREQUAL two)
  target_compile_definitions(stretto_cpu PRIVATE STRETTO_TWO_CPU_TARGETS)
endif()
