# Only the headers of libcurl and OpenSSL: the libraries are the system's, loaded on the first download.
find_path(STRETTO_CURL_HEADERS curl/curl.h REQUIRED)
find_path(STRETTO_OPENSSL_HEADERS openssl/evp.h REQUIRED)

stretto_layer(checkpoint
  LINKS stretto_base
  PRIVATE_LINKS ${CMAKE_DL_LIBS})
target_include_directories(stretto_checkpoint SYSTEM PRIVATE ${STRETTO_CURL_HEADERS} ${STRETTO_OPENSSL_HEADERS})
# So that the loops over a row are vectorized.
set_source_files_properties(formats/integer_matrix.cc gguf/blocks.cc quantize/quantizer.cc
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
