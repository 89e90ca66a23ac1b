find_package(CUDAToolkit REQUIRED)

# CMake 3.25 does not know that nvcc takes C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)

stretto_layer(cuda LINKS stretto_base CUDA::cudart_static PRIVATE_LINKS stretto_cpu)
set_target_properties(stretto_cuda PROPERTIES UNITY_BUILD OFF)  # Or CMake 3.31 would join the kernels' files too.

# Tensor maps are passed by value, which draws a note about an ABI change in GCC 4.6.
target_compile_options(stretto_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>")

# As on the host, a multiply and an add are fused only where the source says fmaf.
target_compile_options(stretto_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")
