find_package(GTest REQUIRED)

# One folder per layer. Those with only Python tests have no CMakeLists.txt.
file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
