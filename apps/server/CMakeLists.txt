# cpp-httplib's own CMake target would add TLS and compression, which the server does not use.
find_path(STRETTO_HTTPLIB_INCLUDE httplib.h REQUIRED)
find_package(prometheus-cpp REQUIRED)

include(page/embed.cmake)

stretto_layer(server
  LINKS stretto_engine
  PRIVATE_LINKS prometheus-cpp::core Threads::Threads)
target_include_directories(stretto_server PUBLIC ${PROJECT_SOURCE_DIR}/apps PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(stretto_server SYSTEM PRIVATE ${STRETTO_HTTPLIB_INCLUDE})
# The time goes into system calls, and more optimization of these headers would only slow the build.
target_compile_options(stretto_server PRIVATE -O1)
