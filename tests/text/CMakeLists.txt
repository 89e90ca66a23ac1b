add_executable(text_driver driver.cc)
target_compile_options(text_driver PRIVATE -O0)
target_link_libraries(text_driver PRIVATE stretto_text)
set_target_properties(text_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

stretto_test(text_stream SOURCES stream_test.cc LINKS stretto_text)
