#!/usr/bin/env bash
# Runs the short soak and the HTTP tests under ThreadSanitizer, whose reports make the server's exit status non-zero.
set -euo pipefail
cd "$(dirname "$0")/../.."

build=${STRETTO_BUILD:-$PWD/build}
cmake -S . -B "$build/tsan" -DCMAKE_PREFIX_PATH="${CMAKE_PREFIX_PATH:-$build/deps}" -DCMAKE_BUILD_TYPE=Tsan \
  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=thread" -DSTRETTO_CPU_TARGETS=two -DSTRETTO_CUDA=OFF -DSTRETTO_TESTS=OFF >/dev/null
cmake --build "$build/tsan" --parallel "${JOBS:-$(getconf _NPROCESSORS_ONLN)}" --target stretto
STRETTO_BUILD=$build/tsan python3 -m pytest -m "not slow" tests/server/test_soak.py tests/server/test_http_server.py
