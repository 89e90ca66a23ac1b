#!/bin/sh
# Says in one line which of the tools that the build cannot install for itself is missing or too old.
stop() {
  echo "Stretto needs $1" >&2
  exit 1
}

compiler=${CXX:-c++}
command -v "${compiler%% *}" >/dev/null || stop "a C++ compiler, and $compiler was not found: install g++ 12 or later"
printf '#include <span>\nstd::span<const char> name = __FILE_NAME__;\n' |
  $compiler -std=c++20 -fsyntax-only -x c++ - 2>/dev/null ||
  stop "a compiler as recent as g++ 12, and $compiler is too old: set CXX to a newer one"

command -v cmake >/dev/null || stop "CMake 3.25 or later, which was not found"
version=$(cmake --version | awk 'NR == 1 { print $3 }')
echo "$version" | awk -F. '{ exit !($1 > 3 || ($1 == 3 && $2 >= 25)) }' ||
  stop "CMake 3.25 or later, and this is $version: \`pip install cmake\` gives a newer one"
