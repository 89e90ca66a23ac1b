#!/usr/bin/env bash
# Builds the fuzzers under AddressSanitizer and UndefinedBehaviorSanitizer, and runs each from fresh seeds.
# The arguments go to libFuzzer, and must limit the run: -runs=N or -max_total_time=SECONDS.
set -euo pipefail
cd "$(dirname "$0")/../.."

build=${STRETTO_BUILD:-$PWD/build}
folder=$build/fuzz
jobs=${JOBS:-$(getconf _NPROCESSORS_ONLN)}
# Unoptimized, since instrumented code takes several times as long to optimize as to compile.
flags="-gline-tables-only -D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"
cmake -S . -B "$folder" -DCMAKE_PREFIX_PATH="${CMAKE_PREFIX_PATH:-$build/deps}" -DCMAKE_CXX_COMPILER=clang++ \
  -DCMAKE_BUILD_TYPE=Fuzz -DCMAKE_CXX_FLAGS="$flags" -DSTRETTO_FUZZ=ON -DSTRETTO_CUDA=OFF >/dev/null
cmake --build "$folder" --parallel "$jobs" --target fuzzers

rm -rf "$folder/corpus"
python3 tests/fuzz/write_seeds.py "$folder/corpus"

fuzz() {
  local corpus=$1 fuzzer=${1%/corpus/*}/${1##*/}_fuzz
  if ! "$fuzzer" -timeout=20 -artifact_prefix="$fuzzer-" "${@:2}" "$corpus" 2>"$fuzzer.log"; then
    grep -v '^#[0-9]' "$fuzzer.log" >&2
    return 1
  fi
  echo "${fuzzer##*/}: $(tail -n 1 "$fuzzer.log")"
}
export -f fuzz
printf '%s\0' "$folder"/corpus/* | xargs -0 -P "$jobs" -I{} bash -c 'fuzz "$@"' fuzz {} "$@"
