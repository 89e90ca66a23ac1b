# Compiler settings, and CUDA where nvcc is found.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# Contraction is off because a compiler may fuse a multiply and an add in one loop shape and not in another, which
# would make a row's result depend on the row count.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
if(STRETTO_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()

# On Arm, conda-forge's Highway calls a libgcc newer than GCC 12's, which it finds beside itself at run time.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_link_options(LINKER:--allow-shlib-undefined)
endif()

find_program(STRETTO_NVCC nvcc PATHS /usr/local/cuda/bin)
if(STRETTO_NVCC)
  option(STRETTO_CUDA "Build the CUDA back end" ON)
else()
  option(STRETTO_CUDA "Build the CUDA back end" OFF)
endif()
if(STRETTO_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${STRETTO_NVCC})
  endif()
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "GPU generations to compile for")
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
    message(FATAL_ERROR "CUDA ${CMAKE_CUDA_COMPILER_VERSION} is too old: install 12 or later, or set -DSTRETTO_CUDA=OFF")
  endif()
  # CMake 3.25 ignores CMAKE_CUDA_STANDARD 20.
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr>")
endif()
