#!/usr/bin/env bash
# Installs the last commit with pip in three ways, each into a new environment, and uses each once its sources and
# build folder are gone. With ccache the three builds cost one. CMAKE_ARGS adds to their settings.
set -euo pipefail
cd "$(dirname "$0")/../.."

root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
checkout=$work/checkout
model=$root/tests/data/models/qwen3
cd "$work"

export CMAKE_ARGS="-DSTRETTO_CUDA=OFF -DSTRETTO_CPU_TARGETS=two ${CMAKE_ARGS:-}" SKBUILD_BUILD_DIR=build
if command -v ccache >/dev/null; then
  # pip clones into a folder with a new name each time, so the cache must see paths relative to the build folder.
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1 TMPDIR=$work
fi
pip=(python3 -m pip --quiet --disable-pip-version-check --no-cache-dir)

check() {
  local way=$1 venv=$work/$1
  local install=("${pip[@]}" --python "$venv/bin/python" install)
  python3 -m venv --without-pip "$venv"
  git clone --quiet "$root" "$checkout"
  case $way in
    folder) "${install[@]}" "$checkout" ;;
    wheel) "${pip[@]}" wheel --wheel-dir dist "$checkout" && "${install[@]}" dist/stretto-*.whl || return ;;
    git) "${install[@]}" "git+file://$checkout" ;;
  esac
  rm -rf "$checkout"

  local package=("$venv"/lib/python*/site-packages/stretto)
  ls "${package[0]}"/{py.typed,_core.pyi,share/licenses/stretto/xgrammar/NOTICE} >/dev/null
  env -i "$venv/bin/stretto" generate --model "$model" --prompt "Count from 3 to 9." >replies
  env -i "$venv/bin/python" "$root/examples/stream.py" "$model" >>replies
  diff <(head -n 2 replies) <(printf '%s\n' "3, 4, 5, 6, 7, 8, 9."{,})
  if env -i ldd "${package[0]}"/{bin/stretto,_core.*so} | grep '=>' | grep -v -e "=> $venv/" -e '=> /lib' -e '=> /usr/lib'; then
    echo "install.sh: those libraries are neither the package's nor the system's" >&2
    return 1
  fi
  echo "install.sh: $way passed"
}

(($#)) || set -- folder wheel git
for way; do check "$way"; done
