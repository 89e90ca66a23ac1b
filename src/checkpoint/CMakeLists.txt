find_package(OpenSSL REQUIRED COMPONENTS Crypto)
# Only libcurl's headers: the library is the system's, loaded on the first download.
find_path(STRETTO_CURL_HEADERS curl/curl.h REQUIRED)

stretto_layer(checkpoint
  SOURCES checkpoint.cc config.cc file.cc names.cc quantization_config.cc quantize_on_read.cc quantizer.cc
          random_weights.cc safetensors.cc tensor.cc tensor_files.cc weight_files.cc write_quantized.cc
          hub/cache.cc hub/client.cc hub/http.cc hub/partial_blob.cc hub/settings.cc hub/snapshot.cc
          torch/archive.cc torch/pickle.cc torch/zip.cc
  LINKS stretto_base
  PRIVATE_LINKS OpenSSL::Crypto ${CMAKE_DL_LIBS})
target_include_directories(stretto_checkpoint SYSTEM PRIVATE ${STRETTO_CURL_HEADERS})
# So that the loops over a row are vectorized.
set_source_files_properties(quantizer.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
