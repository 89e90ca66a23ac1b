# The Clang that Xcode 16 is based on, and its libc++.
channels: [conda-forge, nodefaults]
dependencies:
  - clangxx=17
  - libcxx-devel=17
