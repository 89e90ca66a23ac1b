# libstretto: the engine behind the C++ and C APIs, and nothing else.
add_library(stretto_library SHARED c_api.cc)
target_link_libraries(stretto_library PRIVATE stretto_engine)
target_include_directories(stretto_library INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_options(stretto_library PRIVATE -O1)
if(NOT APPLE)
  target_link_options(stretto_library PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endif()
set_target_properties(stretto_library PROPERTIES
  OUTPUT_NAME stretto EXPORT_NAME stretto LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# A wheel cannot hold the symbolic link that a versioned name needs.
if(NOT SKBUILD)
  set_target_properties(stretto_library PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR})
endif()
