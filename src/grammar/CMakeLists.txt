include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)

# src/text has found utf8proc.
stretto_layer(grammar
  LINKS stretto_text
  PRIVATE_LINKS xgrammar ${STRETTO_UTF8PROC_LIBRARY})
target_include_directories(stretto_grammar SYSTEM PRIVATE ${STRETTO_UTF8PROC_INCLUDE})
