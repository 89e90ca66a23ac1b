# Apart from the program so that the tests can drive the live view with text of their choosing.
stretto_layer(terminal
  SOURCES live_view.cc output.cc text_layout.cc
  LINKS stretto_base
  PRIVATE_LINKS ${STRETTO_UTF8PROC_LIBRARY})
target_include_directories(stretto_terminal PUBLIC ${PROJECT_SOURCE_DIR}/apps)
target_include_directories(stretto_terminal SYSTEM PRIVATE ${STRETTO_UTF8PROC_INCLUDE})

find_package(CLI11 REQUIRED)
find_library(STRETTO_EDIT_LIBRARY edit REQUIRED)
find_path(STRETTO_EDIT_INCLUDE histedit.h REQUIRED)

add_executable(stretto
  arguments.cc batch.cc bench.cc cache_commands.cc chat.cc generate.cc input.cc interrupt.cc line_editor.cc main.cc
  model_commands.cc options_page.cc perplexity.cc reply.cc request.cc serve.cc status_line.cc)
target_include_directories(stretto SYSTEM PRIVATE ${STRETTO_EDIT_INCLUDE})
target_link_libraries(stretto PRIVATE stretto_bench stretto_engine stretto_image stretto_server stretto_terminal CLI11::CLI11
  ${STRETTO_EDIT_LIBRARY})
stretto_allow_unity(stretto)
# Only start-up time depends on this code, and more optimization of CLI11 and the JSON library would slow the build.
target_compile_options(stretto PRIVATE -O1)
