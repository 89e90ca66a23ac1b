#!/usr/bin/env bash
# Makes the release files in dist/: a tarball, and manylinux wheels, for every GPU and processor that Stretto supports.
# Arguments pick among `tarball` and the wheels' Python versions. CMAKE_ARGS adds to the settings.
set -euo pipefail
cd "$(dirname "$0")/.."

max_wheel_bytes=50000000
build=${STRETTO_BUILD:-$PWD/build}
tools=$build/venv/package
# All the files are linked from the objects in this one folder. It lies beside the usual one so that relative paths, and
# therefore ccache's entries, are the same in both.
folder=$build-package
version=$(sed -n 's/^project(stretto VERSION \([0-9.]*\).*/\1/p' CMakeLists.txt)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python3 scripts/create_prefix.py requirements/package.yml "$tools"
pip=(-m pip --quiet --disable-pip-version-check)
"$tools/bin/python" "${pip[@]}" install --root-user-action=ignore -r requirements/package.txt

# CXX is set since pip would otherwise choose the compiler that built Python.
export CXX=${CXX:-c++} CMAKE_GENERATOR=Ninja CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-$(nproc)}
export CMAKE_ARGS="-DSTRETTO_TESTS=OFF -DSTRETTO_CUDA=ON -DCMAKE_CUDA_COMPILER=$tools/bin/nvcc ${CMAKE_ARGS:-}"
[[ -z ${CMAKE_PREFIX_PATH:-} ]] || export STRETTO_CREATE_PREFIX=OFF

make_tarball() {
  local name arguments
  name=stretto-$version-linux-$(uname -m)
  read -ra arguments <<<"$CMAKE_ARGS"
  cmake --fresh -S . -B "$folder" "${arguments[@]}" >/dev/null
  cmake --build "$folder" --target stretto stretto_library
  cmake --install "$folder" --strip --prefix "$work/$name" >/dev/null
  tar -C "$work" --owner=0 --group=0 --sort=name -czf "dist/$name.tar.gz" "$name"
  echo "package.sh: made dist/$name.tar.gz"
}

make_wheel() {
  local python=$tools wheel
  if [[ $1 != 3.12 ]]; then
    python=$build/venv/python$1
    printf 'channels: [conda-forge, nodefaults]\ndependencies: [python=%s, pip]\n' "$1" >"$work/python.yml"
    python3 scripts/create_prefix.py "$work/python.yml" "$python"
  fi
  # auditwheel copies the libraries in, in place of CMake, under names that cannot clash with another package's.
  rm -rf "$folder/CMakeCache.txt" "$work"/{built,repaired}
  "$python/bin/python" "${pip[@]}" wheel . --wheel-dir "$work/built" -Cbuild-dir="$folder" -Cinstall.components=Unspecified
  PATH=$tools/bin:$PATH LD_LIBRARY_PATH=${CMAKE_PREFIX_PATH:-$folder/deps}/lib \
    auditwheel repair --only-plat --wheel-dir "$work/repaired" "$work"/built/*.whl
  wheel=$(basename "$work"/repaired/*-manylinux*.whl)
  if (($(stat -c %s "$work/repaired/$wheel") > max_wheel_bytes)); then
    echo "package.sh: $wheel is larger than $max_wheel_bytes bytes" >&2
    exit 1
  fi
  mv "$work/repaired/$wheel" dist/
  echo "package.sh: made dist/$wheel"
}

# The wheel for 3.12 uses the stable ABI, and so serves every later Python.
(($#)) || set -- tarball 3.10 3.11 3.12
mkdir -p dist
for file; do
  case $file in
    tarball) make_tarball ;;
    3.1[012]) make_wheel "$file" ;;
    *) echo "package.sh: expected tarball, 3.10, 3.11 or 3.12, not $file" >&2; exit 1 ;;
  esac
done
