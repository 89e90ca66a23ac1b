# The C++ libraries. The compiler, CMake and CUDA come from the system.
channels: [conda-forge, nodefaults]
dependencies:
  - libhwy=1.4
  - nlohmann_json=3.12
  - cli11=2.7
  - fmt=12.1
  - cpp-httplib=0.43
  - openssl=3
  - zstd              # cpp-httplib's CMake target needs it but does not declare it
  - libcurl           # for its headers only: the system's library is loaded on the first download
  - pcre2=10.47
  - libutf8proc=2.11
  - libjpeg-turbo=3
  - libpng=1.6
  - libwebp-base=1.6
  - giflib=6
  - zlib
  - libedit
  - prometheus-cpp=1.3
  - gtest=1.17
