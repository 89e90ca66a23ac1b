stretto_layer(checkpoint
  SOURCES checkpoint.cc config.cc file.cc names.cc quantization_config.cc random_weights.cc safetensors.cc tensor.cc
          tensor_files.cc weight_files.cc
  LINKS stretto_base)
