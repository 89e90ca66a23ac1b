# libFuzzer programs for the parsers. run.sh configures a build folder of their own, with Clang and the sanitizers.
if(NOT STRETTO_FUZZ)
  return()
endif()

# Only the part of the layer that reads files, which halves its build time.
set(readers file.cc names.cc tensor.cc formats/safetensors.cc formats/torch/archive.cc formats/torch/pickle.cc
            formats/torch/zip.cc config.cc planes.cc gguf/blocks.cc gguf/header.cc gguf/model.cc
            gguf/model_config.cc gguf/model_weights.cc gguf/vocabulary.cc)
list(TRANSFORM readers PREPEND ${PROJECT_SOURCE_DIR}/src/checkpoint/)
stretto_layer(tensor_readers SOURCES ${readers} LINKS stretto_base)

add_custom_target(fuzzers)
foreach(name IN ITEMS gguf pickle reply_parser safetensors template tokenizer)
  add_executable(${name}_fuzz ${name}_fuzz.cc)
  target_link_libraries(${name}_fuzz PRIVATE stretto_tensor_readers stretto_text)
  target_link_options(${name}_fuzz PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name}_fuzz)
endforeach()
