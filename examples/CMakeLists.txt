# A project of its own, which uses an installed Stretto.
cmake_minimum_required(VERSION 3.25)
project(stretto_examples LANGUAGES C CXX)

find_package(stretto 0.1 REQUIRED)

add_executable(stream_cpp stream.cc)
target_compile_features(stream_cpp PRIVATE cxx_std_20)
target_link_libraries(stream_cpp PRIVATE stretto::stretto)

add_executable(stream_c stream.c)
target_link_libraries(stream_c PRIVATE stretto::stretto)
