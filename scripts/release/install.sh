#!/usr/bin/env bash
# Installs Stretto in each way that docs/install.md gives, outside the checkout, and runs a toy model and a Hub model with
# nothing but what was installed. Arguments pick steps: `package` makes the files that `wheel` and `tarball` try, and
# `folder` and `git` have pip build the last commit. CMAKE_ARGS adds to the builds' settings.
set -euo pipefail
cd "$(dirname "$0")/../.."

root=$PWD
build=${STRETTO_BUILD:-$root/build}
toy=$root/tests/data/models/qwen3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export HF_HUB_CACHE=$work/hub

stop() {
  echo "install.sh: $1" >&2
  exit 1
}

# The arguments are the folder that was installed into, and the programs and libraries in it.
check_program() {
  local prefix=$1
  [[ $(env -i "$prefix/bin/stretto" generate "$toy" -p "Count from 3 to 9.") == "3, 4, 5, 6, 7, 8, 9." ]] ||
    stop "the program gave a wrong reply"
  "$prefix/bin/stretto" generate HuggingFaceTB/SmolLM2-135M-Instruct -p "What is the capital of France?" | grep Paris
  if env -i ldd "${@:2}" | grep '=>' | grep -v -e "=> $prefix/" -e '=> /lib' -e '=> /usr/lib'; then
    stop "those libraries are neither the package's nor the system's"
  fi
}

# The arguments are a Python, and what pip is to install for it.
check_with_pip() {
  local venv=$work/venv package
  "$1" -m venv --clear --without-pip "$venv"
  python3 -m pip --quiet --disable-pip-version-check --no-cache-dir --python "$venv/bin/python" install "$2"
  rm -rf "$work/checkout"
  package=$("$venv/bin/python" -c 'import stretto; print(*stretto.__path__)')
  ls "$package"/{py.typed,_core.pyi,share/licenses/stretto/xgrammar/NOTICE} >/dev/null
  check_program "$venv" "$package"/{bin/stretto,_core.*so}
  env -i "$venv/bin/python" "$root/examples/stream.py" "$toy" | grep -F "3, 4, 5, 6, 7, 8, 9."
}

check_wheels() {
  local wheel tag python
  for wheel in "$root"/dist/*.whl; do
    [[ -f $wheel ]] || stop "dist holds no wheel"
    tag=${wheel##*/stretto-*-cp3}
    python=$build/venv/python3.${tag%%-*}
    [[ $wheel != *-abi3-* ]] || python=$build/venv/package
    check_with_pip "$python/bin/python" "$wheel"
  done
}

check_tarball() {
  mkdir unpacked
  tar -xzf "$root"/dist/stretto-*.tar.gz --strip-components=1 -C unpacked
  check_program "$work/unpacked" "$work"/unpacked/{bin/stretto,lib/libstretto.so}
}

# CUDA is left to `package`. ccache sees each build as that of a checkout's `build`, and so has its objects already.
check_source() (
  export CMAKE_ARGS="-DSTRETTO_CUDA=OFF ${CMAKE_ARGS:-}" CXX=${CXX:-c++} SKBUILD_BUILD_DIR=build
  export CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1 TMPDIR=$work CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-$(nproc)}
  [[ -z ${CMAKE_PREFIX_PATH:-} ]] || export STRETTO_CREATE_PREFIX=OFF
  git clone --quiet "$root" "$work/checkout"
  check_with_pip python3 "$1"
)

(($#)) || set -- package wheel tarball folder git
for step; do
  case $step in
    package) rm -f "$root"/dist/stretto-*; "$root/scripts/package.sh" ;;
    wheel) check_wheels ;;
    tarball) check_tarball ;;
    folder) check_source "$work/checkout" ;;
    git) check_source "git+file://$work/checkout" ;;
    *) stop "there is no step named $step" ;;
  esac
  echo "install.sh: $step passed"
done
