stretto_layer(base LINKS nlohmann_json::nlohmann_json Threads::Threads)
# Only fmt's headers: format.cc compiles the rest, so that nothing depends on a prebuilt C++ runtime.
target_include_directories(stretto_base SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
# So that the loops over a row are vectorized.
set_source_files_properties(dequantize.cc PROPERTIES COMPILE_OPTIONS -O3)
