#!/usr/bin/env bash
# A new user's first command: `make run` in a fresh clone of the last commit, with no compiler cache. That build joins
# each layer's files and has one set of kernels, so the conformance cases then run on it too.
set -euo pipefail
cd "$(dirname "$0")/../.."

clone=$(mktemp -d)
trap 'rm -rf "$clone"' EXIT
git clone --quiet . "$clone"
time env -u MAKEFLAGS -u CMAKE_FLAGS -u BUILD CCACHE_DISABLE=1 make -C "$clone" run
STRETTO_BUILD=$clone/build python3 -m pytest -q tests/engine/test_conformance.py
