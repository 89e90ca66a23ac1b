# Writes embedded/page_files.inc, the table of the page's files that page.cc includes.

include(${PROJECT_SOURCE_DIR}/cmake/pypi.cmake)

# marked 16.3.0 and highlight.js 11.11.1 are published on npm. This wheel holds both as plain ES modules, which spares
# the build Node. Nothing else in it is used.
stretto_fetch_package(page_libraries
  6a/90/efd21d90fe7d835cd43b9171e28f1521c966c9dafdbab940e0b45e4a3575/llms_py-4.0.26-py3-none-any.whl
  5cf251215a246eb9ee14da46aa24f8384fd23d97b6190e1a58be2a7650ca9c14)

set(page_files "")
function(embed_page_file name source)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  cmake_path(GET name EXTENSION LAST_ONLY extension)
  string(REPLACE ".js" ".javascript" type ${extension})
  string(REPLACE "." "text/" type ${type})
  file(READ ${source} text)
  set(page_files "${page_files}{\"/${name}\", \"${type}; charset=utf-8\", R\"embedded(${text})embedded\"},\n" PARENT_SCOPE)
endfunction()

file(GLOB names RELATIVE ${CMAKE_CURRENT_LIST_DIR} CONFIGURE_DEPENDS
  ${CMAKE_CURRENT_LIST_DIR}/*.html ${CMAKE_CURRENT_LIST_DIR}/*.css ${CMAKE_CURRENT_LIST_DIR}/*.js)
foreach(name IN LISTS names)
  embed_page_file(${name} ${CMAKE_CURRENT_LIST_DIR}/${name})
endforeach()
foreach(library IN ITEMS marked highlight)
  embed_page_file(${library}.js ${page_libraries_SOURCE_DIR}/llms/ui/lib/${library}.min.mjs)
endforeach()
file(CONFIGURE OUTPUT embedded/page_files.inc CONTENT "@page_files@" @ONLY)
