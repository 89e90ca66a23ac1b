# Writes embedded/page_files.inc, the table of the page's files that page.cc includes.

include(FetchContent)

# Unpacks Debian's package node-<name>, which spares the build Node and suits every system, and sets <name>_SOURCE_DIR.
# Debian's snapshots keep a file, by its SHA-1, after its release has left the mirrors. For a build without a network,
# unpack the package with `dpkg -x` and set FETCHCONTENT_SOURCE_DIR_<NAME>.
macro(fetch_page_library name version sha1 sha256)
  FetchContent_Declare(${name}
    URL https://deb.debian.org/debian/pool/main/n/node-${name}/node-${name}_${version}_all.deb
        https://snapshot.debian.org/file/${sha1}
    URL_HASH SHA256=${sha256}
    DOWNLOAD_NAME ${name}.tar  # CMake unpacks only the extensions that it knows, and then goes by the contents.
    DOWNLOAD_EXTRACT_TIMESTAMP ON)
  FetchContent_MakeAvailable(${name})
  if(EXISTS ${${name}_SOURCE_DIR}/data.tar.xz AND NOT EXISTS ${${name}_SOURCE_DIR}/usr)
    file(ARCHIVE_EXTRACT INPUT ${${name}_SOURCE_DIR}/data.tar.xz DESTINATION ${${name}_SOURCE_DIR})
  endif()
endmacro()

fetch_page_library(marked 4.2.3+ds+~4.0.7-4 e4aa7b395b124c872f537178fc2e6e891941f648
  6ee035d2b0f93a00d77c30d0e0d60e94c520a49a717c6640cfc0a3cf891a570b)
fetch_page_library(prismjs 1.29.0+dfsg+~1.26.0-1 caae2ee3393fa88a381f3b2a644bc36264459aee
  66365f7e694f28ae4db54f0c20717ed72c60f3f1c08d21a2cc287ad22ebae74a)

# Prism's core and grammars as one module. A grammar comes after those that it extends.
set(prism "globalThis.Prism = { manual: true };\n")
foreach(part IN ITEMS core markup markup-templating css clike javascript typescript jsx tsx bash shell-session c cpp cmake
                      csharp diff docker go graphql ini java json kotlin less lua makefile markdown objectivec perl php
                      python r ruby rust scss sql swift toml visual-basic wasm yaml)
  file(READ ${prismjs_SOURCE_DIR}/usr/share/nodejs/prismjs/components/prism-${part}.min.js text)
  string(APPEND prism "${text}\n")
endforeach()
file(CONFIGURE OUTPUT prism.js CONTENT "@prism@export default Prism;\n" @ONLY)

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
embed_page_file(marked.js ${marked_SOURCE_DIR}/usr/share/nodejs/marked/lib/marked.esm.js)
embed_page_file(prism.js ${CMAKE_CURRENT_BINARY_DIR}/prism.js)
file(CONFIGURE OUTPUT embedded/page_files.inc CONTENT "@page_files@" @ONLY)
