# XGrammar's C++ library, as the target xgrammar. Its wheels hold no headers, so it is built from its source package.
# For a build without a network, unpack that package and set FETCHCONTENT_SOURCE_DIR_XGRAMMAR.

include(FetchContent)
set(folder 03/0f/29f521535729be740779c2c98b630ef6607cf28be9b669895dd2b821ff63)
FetchContent_Declare(xgrammar
  URL https://files.pythonhosted.org/packages/${folder}/xgrammar-0.2.8.tar.gz
  URL_HASH SHA256=8305646fd2b319d6c3003f51a1665e54cbbe9cba1fb636bc41d0b46434ccbb80
  DOWNLOAD_EXTRACT_TIMESTAMP ON
  SOURCE_SUBDIR none)  # No such folder exists, which leaves the package's own build out.
FetchContent_MakeAvailable(xgrammar)

# Only what parses EBNF and makes automata of it, and in one translation unit, since most of the time goes into headers.
# src/grammar/matching/graph.cc takes the library's log.
set(sources fsm fsm_builder grammar_builder grammar_functor grammar_parser suffix_automata support/recursion_guard)
list(TRANSFORM sources REPLACE ".+" "#include <\\0.cc>\n")
string(JOIN "" includes ${sources})
file(CONFIGURE OUTPUT xgrammar.cc CONTENT "${includes}")
add_library(xgrammar STATIC ${CMAKE_CURRENT_BINARY_DIR}/xgrammar.cc)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(xgrammar PRIVATE -O1 -w)
target_compile_definitions(xgrammar PUBLIC
  XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
foreach(folder IN ITEMS include cpp 3rdparty/picojson 3rdparty/dlpack/include)
  target_include_directories(xgrammar SYSTEM PUBLIC ${xgrammar_SOURCE_DIR}/${folder})
endforeach()
target_link_libraries(xgrammar PUBLIC Threads::Threads)
