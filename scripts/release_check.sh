#!/usr/bin/env bash
# `make release-check`: the slow tests, then each script in scripts/release. All run even if one fails, and it ends by
# listing what failed and what was skipped. A script says that it skipped something in a line that holds "skipped, ".
set -uo pipefail
cd "$(dirname "$0")/.." || exit

logs=${STRETTO_BUILD:-$PWD/build}/release-check
rm -rf "$logs"
mkdir -p "$logs"
failed=()

run() {
  local name=$1 start=$SECONDS
  shift
  echo "== $name"
  "$@" 2>&1 | tee "$logs/$name.log" || failed+=("$name")
  echo "== $name took $((SECONDS - start)) s"
}

run slow-tests python3 -m pytest -m slow
for check in scripts/release/*.sh; do run "$(basename "$check" .sh)" "$check"; done

echo "== Skipped"
grep -hE '^SKIPPED |skipped, ' "$logs"/*.log | sort -u | grep . || echo "Nothing."
echo "== Failed"
echo "${failed[*]:-Nothing.}"
((${#failed[@]} == 0))
