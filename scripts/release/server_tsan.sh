#!/usr/bin/env bash
# Runs the short soak and the HTTP tests under ThreadSanitizer, whose reports make the server's exit status non-zero.
set -euo pipefail
cd "$(dirname "$0")/../.."

build=${STRETTO_BUILD:-$PWD/build}
cmake --preset tsan -B "$build/tsan" -DCMAKE_PREFIX_PATH="${CMAKE_PREFIX_PATH:-$build/deps}" -DSTRETTO_UNITY=ON >/dev/null
cmake --build "$build/tsan" --parallel "${JOBS:-$(getconf _NPROCESSORS_ONLN)}" --target stretto
STRETTO_BUILD=$build/tsan python3 -m pytest -m "not slow" tests/server/test_soak.py tests/server/test_http_server.py
