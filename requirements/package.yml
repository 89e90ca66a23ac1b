# What scripts/package.sh builds the release files with, beside the system's C++ compiler.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pip
  - patchelf
  - cuda-version=13.0
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-cudart-static
