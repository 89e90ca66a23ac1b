#!/usr/bin/env bash
# Compiles the CUDA back end with CUDA 12.0, for both sets of kernels. The release files are built with CUDA 13.
set -euo pipefail
cd "$(dirname "$0")/../.."

build=${STRETTO_BUILD:-$PWD/build}
toolkit=$build/venv/cuda-oldest
python3 scripts/create_prefix.py requirements/cuda-oldest.yml "$toolkit"
compiler=$toolkit/bin/$(uname -m)-conda-linux-gnu-g++
cmake -S . -B "$build/cuda-oldest" -DCMAKE_PREFIX_PATH="${CMAKE_PREFIX_PATH:-$build/deps}" -DSTRETTO_TESTS=OFF \
  -DSTRETTO_CUDA=ON -DCMAKE_CUDA_COMPILER="$toolkit/bin/nvcc" -DCMAKE_CUDA_HOST_COMPILER="$compiler" \
  -DCMAKE_CUDA_ARCHITECTURES="80-real;90a-real" -DCMAKE_OPTIMIZE_DEPENDENCIES=ON >/dev/null
cmake --build "$build/cuda-oldest" --parallel "${JOBS:-$(nproc)}" --target stretto_cuda
echo "cuda_oldest.sh: passed"
