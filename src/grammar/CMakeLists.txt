include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)

stretto_layer(grammar
  LINKS stretto_text
  PRIVATE_LINKS xgrammar)
