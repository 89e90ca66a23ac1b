#!/usr/bin/env bash
# Cross-builds the program for aarch64 and runs conformance cases on NEON under QEMU. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."

for tool in aarch64-linux-gnu-g++ qemu-aarch64 micromamba; do
  command -v $tool >/dev/null || { echo "arm.sh: skipped, since it needs g++-aarch64-linux-gnu, qemu-user and micromamba"; exit; }
done
build=${STRETTO_BUILD:-$PWD/build}
host=${CMAKE_PREFIX_PATH:-$build/deps}
arm=$build/arm
mkdir -p "$arm/emulated"

# CLI11 and cpp-httplib are only headers, so the host's serve. Older versions of Highway and giflib are enough here.
sed -E '/- (cli11|cpp-httplib|gtest|zstd)/d; s/libhwy=.*/libhwy>=1.3/; s/giflib=.*/giflib>=5.2/' environment.yml >"$arm/environment.yml"
CONDA_SUBDIR=linux-aarch64 python3 scripts/create_prefix.py "$arm/environment.yml" "$arm/deps"
CMAKE_PREFIX_PATH='' cmake -S . -B "$arm" --toolchain cmake/aarch64.cmake -DCMAKE_PREFIX_PATH="$arm/deps" \
  -DCLI11_DIR="$host/share/cmake/CLI11" -DSTRETTO_HTTPLIB_INCLUDE="$host/include" -DSTRETTO_TESTS=OFF -DSTRETTO_UNITY=ON >/dev/null
cmake --build "$arm" --parallel "${JOBS:-$(getconf _NPROCESSORS_ONLN)}" --target stretto

printf '#!/usr/bin/env bash\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu %q "$@"\n' "$arm/stretto" >"$arm/emulated/stretto"
chmod +x "$arm/emulated/stretto"

run_cases() {
  echo "arm.sh: $1"
  QEMU_CPU=$1 STRETTO_BUILD=$arm/emulated python3 -m pytest -q tests/engine/test_conformance.py -k "not cuda and ($2)" "${@:3}"
}

# QEMU is over a hundred times slower, so plain NEON runs a few models that have every kind of layer between them. A
# processor with dot products but no BF16 differs from it only in the quantized matmuls.
run_cases cortex-a72 "autoregressive or qwen3.5 or 4bit" "$@"
run_cases neoverse-n1 4bit "$@"
