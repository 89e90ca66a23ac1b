# The oldest CUDA toolkit that Stretto builds with, and the newest compiler that it accepts.
channels: [conda-forge, nodefaults]
dependencies:
  - cuda-version=12.0
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-cudart-static
  - gxx_impl_linux-64=12
