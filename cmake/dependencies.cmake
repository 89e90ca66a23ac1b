# The libraries that several layers use. A layer finds those that only it needs.

if(CMAKE_PREFIX_PATH OR NOT "$ENV{CMAKE_PREFIX_PATH}" STREQUAL "")
  set(no_prefix_given OFF)
else()
  set(no_prefix_given ON)
endif()
option(STRETTO_CREATE_PREFIX "Install the libraries of environment.yml into the build folder" ${no_prefix_given})
if(STRETTO_CREATE_PREFIX)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  set(environment environment.yml)
  if(CMAKE_HOST_SYSTEM MATCHES "^Linux" AND CMAKE_HOST_SYSTEM_PROCESSOR STREQUAL x86_64
     AND EXISTS ${PROJECT_SOURCE_DIR}/environment.lock.yml)
    set(environment environment.lock.yml)
  endif()
  execute_process(
    COMMAND ${Python3_EXECUTABLE} scripts/create_prefix.py ${environment} ${PROJECT_BINARY_DIR}/deps
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "Could not install the libraries. To use installed ones, set CMAKE_PREFIX_PATH.")
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${environment})
  list(APPEND CMAKE_PREFIX_PATH ${PROJECT_BINARY_DIR}/deps)
endif()

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
