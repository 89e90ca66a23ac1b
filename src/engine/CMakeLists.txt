stretto_layer(engine
  SOURCES
    engine.cc generation.cc loaded_model.cc messages.cc open_model.cc option_table.cc option_value.cc prompt_builder.cc
    reply_shape.cc report.cc request.cc request_defaults.cc scheduler.cc worker.cc
  LINKS stretto_backend stretto_decode stretto_image stretto_text)
set_source_files_properties(engine.cc PROPERTIES COMPILE_DEFINITIONS STRETTO_VERSION="${PROJECT_VERSION}")
