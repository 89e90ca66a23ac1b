#!/usr/bin/env bash
# Runs the CPU kernels, the caches and the scheduler under AddressSanitizer and UndefinedBehaviorSanitizer, and the
# scheduler's randomized test under ThreadSanitizer too, with more seeds than CI has. Arguments pick presets.
set -euo pipefail
cd "$(dirname "$0")/../.."

build=${STRETTO_BUILD:-$PWD/build}
export STRETTO_SCHEDULER_SEEDS=${STRETTO_SCHEDULER_SEEDS:-20}

run_suite() {
  local preset=$1 suite=$2 tests=$3
  cmake --preset "$preset" -B "$build/$preset" -DCMAKE_PREFIX_PATH="${CMAKE_PREFIX_PATH:-$build/deps}" -DSTRETTO_UNITY=ON >/dev/null
  cmake --build "$build/$preset" --parallel "${JOBS:-$(getconf _NPROCESSORS_ONLN)}" --target "${suite}_test"
  "$build/$preset/tests/${suite}_test" --gtest_brief=1 --gtest_filter="$tests-*cuda*:*Cuda*"
}

(($#)) || set -- asan tsan
for preset; do
  case $preset in
    asan) run_suite asan backend '*' && run_suite asan engine '*' || exit ;;
    tsan) run_suite tsan engine '*Pressure*' ;;
    *) echo "sanitizers.sh: expected asan or tsan, not $preset" >&2; exit 1 ;;
  esac
done
