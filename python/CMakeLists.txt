# The extension module, for pip, or for the tests when Python_EXECUTABLE names a Python that has nanobind.
if(NOT Python_EXECUTABLE)
  return()
endif()
find_package(Python 3.10 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_FOUND)
  if(SKBUILD)
    message(FATAL_ERROR "Python's headers are missing: install its development package")
  endif()
  return()
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(stretto_python STABLE_ABI NB_SUPPRESS_WARNINGS module.cc)
target_link_libraries(stretto_python PRIVATE stretto_library)
foreach(library IN ITEMS nanobind-static nanobind-static-abi3)
  if(TARGET ${library})
    target_compile_options(${library} PRIVATE -w)
  endif()
endforeach()
set_target_properties(stretto_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/stretto)

# So that build/python can be imported from.
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/stretto stretto/*.py)
foreach(name IN LISTS modules)
  configure_file(stretto/${name} stretto/${name} COPYONLY)
endforeach()
