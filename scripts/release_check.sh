#!/usr/bin/env bash
# `make release-check`: the slow tests and each script in scripts/release, two at a time. All run even if one fails, and
# it ends by listing what failed and what was skipped. Arguments pick checks, such as `slow-tests arm`.
# A script says that it skipped something in a line that holds "skipped, ".
set -uo pipefail
cd "$(dirname "$0")/.." || exit

export logs=${STRETTO_BUILD:-$PWD/build}/release-check
export JOBS=$(((${JOBS:-$(nproc)} + 1) / 2))
rm -rf "$logs"
mkdir -p "$logs"

run() {
  local name=$1 command=("scripts/release/$1.sh") outcome=passed
  case $name in
    # server_tools.sh runs the two files that need more packages.
    slow-tests)
      command=(python3 -m pytest -m slow -k "not twenty_minutes"
        --ignore=tests/server/test_{clients,outside_tools}.py)
      ;;
    soak) command=(python3 -m pytest -s tests/server/test_soak.py -k twenty_minutes) ;;
  esac
  echo "== $name: writing $logs/$name.log"
  SECONDS=0
  if ! "${command[@]}" >"$logs/$name.log" 2>&1 </dev/null; then
    outcome=FAILED
    echo "$name" >>"$logs/failed"
    tail -n 40 "$logs/$name.log"
  fi
  echo "== $name $outcome in $SECONDS s"
}
export -f run

if (($# == 0)); then
  set -- slow-tests
  for script in scripts/release/*.sh; do set -- "$@" "$(basename "$script" .sh)"; done
  run soak & # Its clients mostly wait, so it takes no turn.
fi
printf '%s\n' "$@" | xargs -P 2 -I{} bash -c 'run "$1"' run {}
wait

echo "== Skipped"
grep -hE '^SKIPPED |skipped, ' "$logs"/*.log | sort -u | grep . || echo "Nothing."
echo "== Failed"
cat "$logs/failed" 2>/dev/null || echo "Nothing."
[[ ! -e $logs/failed ]]
