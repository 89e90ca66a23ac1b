# `cmake --install`: the program, the library with its headers and CMake package, and the libraries that they need.

include(CMakePackageConfigHelpers)

if(APPLE)
  set(origin @loader_path)
else()
  set(origin $ORIGIN)
endif()
set_target_properties(stretto PROPERTIES INSTALL_RPATH ${origin}/../lib/stretto)
set_target_properties(stretto_library PROPERTIES INSTALL_RPATH ${origin}/stretto)

install(TARGETS stretto RUNTIME_DEPENDENCY_SET libraries RUNTIME DESTINATION bin)
install(TARGETS stretto_library EXPORT stretto LIBRARY DESTINATION lib)

# The C++ runtime and OpenSSL must be the system's, since other code in the process uses those too.
if(NOT CMAKE_CROSSCOMPILING)
  get_filename_component(prefix_libraries ${STRETTO_PCRE2_LIBRARY} DIRECTORY)
  install(RUNTIME_DEPENDENCY_SET libraries
    DESTINATION lib/stretto
    DIRECTORIES ${prefix_libraries}
    PRE_EXCLUDE_REGEXES "^lib(stdc\\+\\+|gcc_s|crypto|c|m|dl|rt|pthread)\\.so" "^ld-"
    POST_EXCLUDE_REGEXES "^/(usr/)?lib")
endif()

if(SKBUILD)
  set_target_properties(stretto_python PROPERTIES INSTALL_RPATH ${origin}/lib)
  install(TARGETS stretto_python LIBRARY DESTINATION .)
else()
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/stretto DESTINATION include)
  install(EXPORT stretto FILE strettoConfig.cmake NAMESPACE stretto:: DESTINATION lib/cmake/stretto)
  write_basic_package_version_file(strettoConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(FILES ${PROJECT_BINARY_DIR}/strettoConfigVersion.cmake DESTINATION lib/cmake/stretto)
endif()
