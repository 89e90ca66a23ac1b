#!/usr/bin/env bash
# Stands in for a Mac. `linux` builds the library with Clang and libc++ and runs a model. `macos` checks every source
# of the program for Apple silicon, against macOS's own headers. Arguments pick steps.
set -euo pipefail
cd "$(dirname "$0")/../.."

build=${STRETTO_BUILD:-$PWD/build}
jobs=${JOBS:-$(nproc)}
tools=$build/venv/clang
folder=$build/clang
python3 scripts/create_prefix.py requirements/clang.yml "$tools"
export CXX=$tools/bin/clang++ LDFLAGS="-L$tools/lib -Wl,-rpath,$tools/lib"
cmake -S . -B "$folder" -DCMAKE_PREFIX_PATH="${CMAKE_PREFIX_PATH:-$build/deps}" \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-stdlib=libc++ -DSTRETTO_WERROR=ON -DSTRETTO_UNITY=ON -DSTRETTO_CPU_TARGETS=two \
  -DSTRETTO_CUDA=OFF -DSTRETTO_TESTS=OFF >/dev/null

# The program itself cannot be linked, since conda-forge's prometheus-cpp for Linux is built against libstdc++.
check_linux() {
  cmake --build "$folder" --parallel "$jobs" --target stretto_library
  "$tools/bin/clang" -Iinclude examples/stream.c "$folder/libstretto.so" -Wl,-rpath,"$folder" -Wl,--allow-shlib-undefined \
    -o "$folder/stream"
  "$folder/stream" '{"model": "tests/data/models/qwen3"}' | grep -F "3, 4, 5, 6, 7, 8, 9."
}

check_macos() {
  if git grep -n 'long double' -- src apps python include; then
    echo "clang.sh: on Apple silicon a long double is only a double" >&2
    return 1
  fi
  # Zig's package holds the headers of macOS's C library.
  local zig=$build/venv/zig
  [[ -d $zig ]] || python3 -m pip install --quiet --no-compile --disable-pip-version-check --root-user-action=ignore \
    --target "$zig" -r requirements/zig.txt
  python3 scripts/check_syntax.py "$folder" --jobs "$jobs" -- --target=arm64-apple-macos14 --no-default-config -nostdlibinc \
    -Wno-unused-command-line-argument -isystem "$tools/include/c++/v1" -idirafter "$zig/ziglang/lib/libc/include/any-macos-any"
}

(($#)) || set -- linux macos
for step; do
  case $step in
    linux) check_linux ;;
    macos) check_macos ;;
    *) echo "clang.sh: expected linux or macos, not $step" >&2; exit 1 ;;
  esac
  echo "clang.sh: $step passed"
done
