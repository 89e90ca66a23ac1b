# `cmake --install`: the program, the library with its headers and CMake package, and the libraries that they need.

include(CMakePackageConfigHelpers)

if(APPLE)
  set(origin @loader_path)
else()
  set(origin $ORIGIN)
endif()
get_filename_component(prefix_libraries ${STRETTO_PCRE2_LIBRARY} DIRECTORY)

install(TARGETS stretto RUNTIME_DEPENDENCY_SET libraries RUNTIME DESTINATION bin)
install(TARGETS stretto_library EXPORT stretto LIBRARY DESTINATION lib)

# CMake makes room for an installed file's run path by adding empty entries to the built file's, and the loader takes an
# empty entry for the current folder. So the room is made here, by a longer spelling of the libraries' folder.
function(set_run_paths target folder installed_path)
  if(APPLE)
    set_target_properties(${target} PROPERTIES INSTALL_RPATH ${installed_path})
    return()
  endif()
  string(REPEAT "/." 12 room)
  set_target_properties(${target} PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH ${prefix_libraries}${room} INSTALL_RPATH_USE_LINK_PATH ON)
  set(file "\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${folder}/$<TARGET_FILE_NAME:${target}>")
  install(CODE "file(RPATH_SET FILE \"${file}\" NEW_RPATH \"${installed_path}\")")
endfunction()
set_run_paths(stretto bin ${origin}/../lib/stretto)
set_run_paths(stretto_library lib ${origin}/stretto)

# The C++ runtime must be the system's, since other code in the process uses it too.
if(NOT CMAKE_CROSSCOMPILING)
  install(RUNTIME_DEPENDENCY_SET libraries
    DESTINATION lib/stretto
    COMPONENT libraries
    DIRECTORIES ${prefix_libraries}
    PRE_EXCLUDE_REGEXES "^lib(stdc\\+\\+|gcc_s|c|m|dl|rt|pthread)\\.so" "^ld-"
    POST_EXCLUDE_REGEXES "^/(usr/)?lib")
endif()

set(licenses share/licenses/stretto)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION ${licenses})
foreach(library IN ITEMS marked prismjs)
  FetchContent_GetProperties(${library})
  install(FILES ${${library}_SOURCE_DIR}/usr/share/doc/node-${library}/copyright DESTINATION ${licenses}/${library})
endforeach()
FetchContent_GetProperties(xgrammar)
install(FILES ${xgrammar_SOURCE_DIR}/LICENSE ${xgrammar_SOURCE_DIR}/NOTICE DESTINATION ${licenses}/xgrammar)
# XGrammar includes DLPack, and picojson, whose licence is the top of its header.
install(FILES ${xgrammar_SOURCE_DIR}/3rdparty/dlpack/LICENSE DESTINATION ${licenses}/dlpack)
install(FILES ${xgrammar_SOURCE_DIR}/3rdparty/picojson/picojson.h DESTINATION ${licenses}/picojson)

# The notices of the libraries that are compiled in or copied, where they came from conda packages.
function(install_notices prefix)
  foreach(package IN LISTS ARGN)
    file(GLOB record ${prefix}/conda-meta/${package}-[0-9]*.json)
    if(record)
      file(READ ${record} description)
      string(JSON unpacked ERROR_VARIABLE ignored GET "${description}" extracted_package_dir)
      install(DIRECTORY ${unpacked}/info/licenses/ DESTINATION ${licenses}/${package} OPTIONAL)
    endif()
  endforeach()
endfunction()
install_notices(${prefix_libraries}/.. cli11 cpp-httplib fmt giflib libedit libhwy libjpeg-turbo libpng libutf8proc
  libwebp-base libzlib ncurses nlohmann_json pcre2 prometheus-cpp)
# PCRE2's notice only points to this file.
install(FILES ${prefix_libraries}/../share/doc/pcre2/LICENCE.md DESTINATION ${licenses}/pcre2 OPTIONAL)
if(STRETTO_CUDA)
  get_filename_component(toolkit_programs ${CMAKE_CUDA_COMPILER} DIRECTORY)
  install_notices(${toolkit_programs}/.. cuda-cudart-static)
endif()

if(SKBUILD)
  set_target_properties(stretto_python PROPERTIES INSTALL_RPATH ${origin}/lib)
  install(TARGETS stretto_python LIBRARY DESTINATION .)
else()
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/stretto DESTINATION include PATTERN bench.h EXCLUDE)
  install(EXPORT stretto FILE strettoConfig.cmake NAMESPACE stretto:: DESTINATION lib/cmake/stretto)
  write_basic_package_version_file(strettoConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(FILES ${PROJECT_BINARY_DIR}/strettoConfigVersion.cmake DESTINATION lib/cmake/stretto)
endif()
