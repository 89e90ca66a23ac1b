find_package(CUDAToolkit REQUIRED)

# CMake 3.25 does not know that nvcc takes C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu)
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS *_sm90.cu)
list(REMOVE_ITEM sources ${hopper_sources})

# Only Hopper launches the kernels of these files, so a build for several generations compiles them for Hopper alone.
add_library(stretto_cuda_sm90 OBJECT ${hopper_sources})
if("90a-real" IN_LIST CMAKE_CUDA_ARCHITECTURES)
  set_target_properties(stretto_cuda_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
endif()
target_link_libraries(stretto_cuda_sm90 PRIVATE stretto_base CUDA::cudart_static stretto_cpu)

stretto_layer(cuda SOURCES ${sources} $<TARGET_OBJECTS:stretto_cuda_sm90>
  LINKS stretto_base CUDA::cudart_static
  PRIVATE_LINKS stretto_cpu)
set_target_properties(stretto_cuda PROPERTIES UNITY_BUILD OFF)  # Or CMake 3.31 would join the kernels' files too.

# Tensor maps are passed by value, which draws a note about an ABI change in GCC 4.6.
target_compile_options(stretto_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>")

# As on the host, a multiply and an add are fused only where the source says fmaf.
foreach(target IN ITEMS stretto_cuda stretto_cuda_sm90)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")
endforeach()
