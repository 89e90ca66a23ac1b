include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)

stretto_layer(grammar
  SOURCES grammar.cc keywords.cc pattern.cc reply_rules.cc rules.cc schema.cc strings.cc
  LINKS stretto_text
  PRIVATE_LINKS xgrammar)
