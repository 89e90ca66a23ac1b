# cpp-httplib's own CMake target would add TLS and compression, which the server does not use.
find_path(STRETTO_HTTPLIB_INCLUDE httplib.h REQUIRED)
find_package(prometheus-cpp REQUIRED)

# Each file of the page becomes a string literal that page.cc includes.
foreach(name IN ITEMS index.html style.css app.js reply.js)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/page/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} text)
  file(CONFIGURE OUTPUT embedded/${name}.inc CONTENT "R\"embedded(@text@)embedded\"" @ONLY)
endforeach()

stretto_layer(server
  LINKS stretto_engine
  PRIVATE_LINKS prometheus-cpp::core Threads::Threads)
target_include_directories(stretto_server PUBLIC ${PROJECT_SOURCE_DIR}/apps PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(stretto_server SYSTEM PRIVATE ${STRETTO_HTTPLIB_INCLUDE})
# The time goes into system calls, and more optimization of these headers would only slow the build.
target_compile_options(stretto_server PRIVATE -O1)
