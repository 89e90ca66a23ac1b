find_package(hwy REQUIRED)

set(STRETTO_CPU_TARGETS default CACHE STRING
  "SIMD targets: default, or to build faster on x86-64, two (AVX2 and AVX-512 with VNNI) or native (this processor's best)")
if(NOT STRETTO_CPU_TARGETS MATCHES "^(default|two|native)$")
  message(FATAL_ERROR "STRETTO_CPU_TARGETS is '${STRETTO_CPU_TARGETS}'; expected default, two or native")
endif()

stretto_layer(cpu
  LINKS stretto_base
  PRIVATE_LINKS hwy::hwy)
# Highway includes each kernel's file once for each target, and what is inlined here should not depend on the build.
set_target_properties(stretto_cpu PROPERTIES UNITY_BUILD OFF)
if(STRETTO_CPU_TARGETS STREQUAL two)
  target_compile_definitions(stretto_cpu PRIVATE STRETTO_TWO_CPU_TARGETS)
elseif(STRETTO_CPU_TARGETS STREQUAL native AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  if(NOT STRETTO_BEST_CPU_TARGET)
    try_run(status compiled SOURCE_FROM_CONTENT best_target.cc "
      #include \"${CMAKE_CURRENT_SOURCE_DIR}/simd/targets.h\"
      #include <hwy/targets.h>
      #include <cstdio>
      int main() { std::printf(\"HWY_%s\", hwy::TargetName(hwy::SupportedAndGeneratedTargets().at(0))); }"
      LINK_LIBRARIES hwy::hwy NO_CACHE RUN_OUTPUT_VARIABLE best)
    if(NOT compiled OR NOT status EQUAL 0)
      message(FATAL_ERROR "Could not tell this processor's instruction set. Set STRETTO_CPU_TARGETS to default.")
    endif()
    set(STRETTO_BEST_CPU_TARGET ${best} CACHE INTERNAL "")
  endif()
  target_compile_definitions(stretto_cpu PRIVATE STRETTO_ONE_CPU_TARGET=${STRETTO_BEST_CPU_TARGET})
endif()
