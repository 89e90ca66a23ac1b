#!/usr/bin/env bash
# Runs the GPU tests, then those of the kernels under compute-sanitizer. Without a GPU it says so and succeeds.
# Arguments pick steps, such as `gpu.sh memcheck racecheck`. All of them run even if one fails.
set -euo pipefail
cd "$(dirname "$0")/../.."

export STRETTO_BUILD=${STRETTO_BUILD:-$PWD/build} STRETTO_REQUIRE_CUDA=1
PATH=$PATH:/usr/local/cuda/bin
on_gpu=(--gtest_brief=1 '--gtest_filter=*cuda*:*Cuda*-*/cpu*')

# The tools spend their time on the host, so the tests are dealt out to several processes.
sanitize() {
  local tool=$1 shards suite
  shards=$((($(nproc) + 1) * 2 / 3))
  for suite in "${@:2}"; do
    seq 0 $((shards - 1)) | xargs -P "$shards" -I{} env GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX={} \
      compute-sanitizer --tool "$tool" --error-exitcode 1 --print-limit 20 \
      "$STRETTO_BUILD/tests/${suite}_test" "${on_gpu[@]}" || return
  done
}

run_step() {
  case $1 in
    backend | models | engine) "$STRETTO_BUILD/tests/$1_test" "${on_gpu[@]}" ;;
    requests) python3 -m pytest -q tests/engine ;;
    widths) STRETTO_DEVICE=cuda python3 -m pytest -q tests/reference/test_published_widths.py ;;
    memcheck) sanitize memcheck backend models ;;
    racecheck) STRETTO_CUDA_RACECHECK=1 sanitize racecheck backend ;;
    *) echo "gpu.sh: there is no step named $1" >&2; return 1 ;;
  esac
}

if [[ $(nvidia-smi --list-gpus 2>/dev/null) != GPU* ]]; then
  echo "gpu.sh: skipped, since this machine has no NVIDIA GPU"
  exit
fi

(($#)) || set -- backend models engine requests widths memcheck racecheck
status=0
for step; do
  SECONDS=0
  if run_step "$step"; then outcome=passed; else outcome=FAILED status=1; fi
  echo "gpu.sh: $step $outcome in $SECONDS s"
done
exit $status
