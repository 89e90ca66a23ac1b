#!/usr/bin/env bash
# Runs each fuzzer from a new random seed, for five minutes or FUZZ_SECONDS.
exec "$(dirname "$0")/../../tests/fuzz/run.sh" -max_total_time="${FUZZ_SECONDS:-300}"
