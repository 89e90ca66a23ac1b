add_executable(template_driver driver.cc)
target_compile_options(template_driver PRIVATE -O0)
target_link_libraries(template_driver PRIVATE stretto_text)
set_target_properties(template_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
