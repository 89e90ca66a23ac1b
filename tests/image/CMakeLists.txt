add_executable(image_driver driver.cc)
target_link_libraries(image_driver PRIVATE stretto_image)
set_target_properties(image_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
