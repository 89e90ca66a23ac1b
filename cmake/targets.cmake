# As one file, a layer reads the libraries' headers and instantiates their templates once. A file with options of its own
# is still compiled apart.
function(stretto_allow_unity target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${STRETTO_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  if(STRETTO_UNITY)
    # GCC takes each included source for a header, whose classes should not use an anonymous namespace.
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
  endif()
endfunction()

# stretto_layer(<name> [SOURCES ...] [LINKS ...] [PRIVATE_LINKS ...]) makes the static library stretto_<name>. Without
# SOURCES it takes every source file in the folder and below it.
function(stretto_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS;PRIVATE_LINKS")
  if(NOT arg_SOURCES)
    file(GLOB_RECURSE arg_SOURCES CONFIGURE_DEPENDS *.cc *.cu)
  endif()
  add_library(stretto_${name} STATIC ${arg_SOURCES})
  target_include_directories(stretto_${name} PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(stretto_${name} PUBLIC ${arg_LINKS} PRIVATE ${arg_PRIVATE_LINKS})
  stretto_allow_unity(stretto_${name})
endfunction()

# stretto_test(<name> SOURCES ... LINKS ...) makes the GoogleTest program <name>_test, run from the source folder.
function(stretto_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_executable(${name}_test ${arg_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name}_test PRIVATE -O1)
  target_link_libraries(${name}_test PRIVATE ${arg_LINKS} GTest::gtest_main)
  # conda-forge's GoogleTest needs the newer libstdc++ that lies beside it.
  target_link_directories(${name}_test PRIVATE $<TARGET_FILE_DIR:GTest::gtest>)
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()
