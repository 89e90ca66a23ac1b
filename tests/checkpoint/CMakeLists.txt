stretto_test(checkpoint SOURCES quantize_test.cc reading_test.cc LINKS stretto_checkpoint)

# The Python tests reach the library through this program.
add_executable(checkpoint_driver driver.cc)
target_link_libraries(checkpoint_driver PRIVATE stretto_checkpoint)
set_target_properties(checkpoint_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
