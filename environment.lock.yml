# environment.yml as it was solved for x86-64 Linux.
# Written by scripts/update_locks.py.
channels: [conda-forge, nodefaults]
dependencies:
  - _openmp_mutex=4.5=20_gnu
  - bzip2=1.0.8=hda65f42_10
  - c-ares=1.34.8=hebe6cf0_2
  - ca-certificates=2026.10.18=hbd8a1cb_0
  - cli11=2.7.2=h54a6638_1
  - cpp-httplib=0.43.2=h3b75817_0
  - fmt=12.1.0=h76c4fd7_1
  - giflib=6.1.3=hebe6cf0_2
  - gtest=1.17.0=h171cf75_2
  - icu=78.3=py310h44b86e0_2
  - keyutils=1.6.3=h7cc23a3_1
  - krb5=1.22.2=hbc21106_2
  - libcurl=8.23.0=ha042cf0_0
  - libedit=3.1.20260512=pl5321h373387f_0
  - libev=4.33=h280c20c_3
  - libgcc=16.2.0=ha9f2e26_7
  - libgomp=16.2.0=he0feb66_7
  - libhwy=1.4.0=h57c4cff_2
  - libjpeg-turbo=3.2.0=hb03c661_1
  - libnghttp2=1.68.1=h74cf4be_1
  - libpng=1.6.59=h922cc85_0
  - libpsl=0.23.1=hd9e3e90_1
  - libssh2=1.11.1=h6154650_1
  - libstdcxx=16.2.0=h934c35e_7
  - libutf8proc=2.11.3=hfe17d71_0
  - libwebp-base=1.6.0=hd42ef1d_1
  - libzlib=1.3.2=h25fd6f3_3
  - ncurses=6.6=hdb14827_1
  - nlohmann_json=3.12.0=h54a6638_2
  - openssl=3.6.5=h781a0a9_0
  - pcre2=10.47=h8b3dc9c_1
  - prometheus-cpp=1.3.0=h26ae035_1
  - zlib=1.3.2=h25fd6f3_3
  - zstd=1.5.7=hb78ec9c_7
