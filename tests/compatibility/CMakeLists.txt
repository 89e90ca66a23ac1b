add_executable(released_cpp released_cpp.cc)
target_compile_options(released_cpp PRIVATE -O0)
target_link_libraries(released_cpp PRIVATE stretto_library)
set_target_properties(released_cpp PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
