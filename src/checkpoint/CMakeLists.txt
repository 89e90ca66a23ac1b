find_package(OpenSSL REQUIRED COMPONENTS Crypto)
# Only libcurl's headers: the library is the system's, loaded on the first download.
find_path(STRETTO_CURL_HEADERS curl/curl.h REQUIRED)

stretto_layer(checkpoint
  LINKS stretto_base
  PRIVATE_LINKS OpenSSL::Crypto ${CMAKE_DL_LIBS})
target_include_directories(stretto_checkpoint SYSTEM PRIVATE ${STRETTO_CURL_HEADERS})
# So that the loops over a row are vectorized.
set_source_files_properties(formats/integer_matrix.cc gguf/blocks.cc quantize/quantizer.cc
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
