stretto_layer(bench
  SOURCES bench.cc meter.cc methods.cc passes.cc report.cc session.cc shapes.cc speculation.cc
  LINKS stretto_engine)
# Nothing in these is timed, and optimizing the JSON library is slow.
set_source_files_properties(methods.cc report.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(write_logits write_logits.cc)
target_link_libraries(write_logits PRIVATE stretto_engine)
