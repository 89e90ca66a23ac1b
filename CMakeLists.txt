cmake_minimum_required(VERSION 3.25)
project(stretto VERSION 0.1.0 LANGUAGES CXX)

option(STRETTO_TESTS "Build the tests" ON)
option(STRETTO_NATIVE "Compile only for the GPU and the processor of this machine" OFF)
option(STRETTO_UNITY "Compile each layer as one file: faster the first time, and slower after an edit" ${STRETTO_NATIVE})
option(STRETTO_WERROR "Treat warnings as errors" OFF)

include(cmake/toolchain.cmake)
include(cmake/cuda.cmake)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

# From the bottom up: a layer links only to those before it.
foreach(layer IN ITEMS src/base src/text src/grammar src/checkpoint src/image src/backend src/cache src/runtime
                       src/models src/calibrate src/decode src/engine src/bench src/api apps/server apps/cli python)
  add_subdirectory(${layer})
endforeach()

include(cmake/install.cmake)

if(STRETTO_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
