# XGrammar's C++ library, as the target xgrammar. Its wheels hold no headers, so it is built from its source package.
# For a build without a network, unpack that package and set FETCHCONTENT_SOURCE_DIR_XGRAMMAR.

include(${CMAKE_CURRENT_LIST_DIR}/pypi.cmake)
stretto_fetch_package(xgrammar
  03/0f/29f521535729be740779c2c98b630ef6607cf28be9b669895dd2b821ff63/xgrammar-0.2.8.tar.gz
  8305646fd2b319d6c3003f51a1665e54cbbe9cba1fb636bc41d0b46434ccbb80)

# Two translation units, since most of the time goes into headers. The Lark and structural tag front ends are left out;
# src/grammar/grammar.cc stands in for them, and takes the library's log.
set(matching
  compiled_grammar converter_ext/minimax_m3 earley_parser fsm fsm_builder grammar_compiler grammar_matcher tokenizer_info)
set(converting
  converter_ext/cohere converter_ext/deepseek converter_ext/glm converter_ext/kimi_k3 converter_ext/minimax
  converter_ext/qwen grammar grammar_builder grammar_functor grammar_parser grammar_printer json_schema_converter
  regex_converter suffix_automata support/recursion_guard testing)
add_library(xgrammar STATIC)
foreach(unit IN ITEMS matching converting)
  list(TRANSFORM ${unit} REPLACE ".+" "#include <\\0.cc>\n")
  string(JOIN "" includes ${${unit}})
  file(CONFIGURE OUTPUT ${unit}.cc CONTENT "${includes}")
  target_sources(xgrammar PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${unit}.cc)
endforeach()
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(xgrammar PRIVATE -O1 -w)
target_compile_definitions(xgrammar PUBLIC
  XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
foreach(folder IN ITEMS include cpp 3rdparty/picojson 3rdparty/dlpack/include)
  target_include_directories(xgrammar SYSTEM PUBLIC ${xgrammar_SOURCE_DIR}/${folder})
endforeach()
target_link_libraries(xgrammar PUBLIC Threads::Threads)
