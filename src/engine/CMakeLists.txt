stretto_layer(engine LINKS stretto_backend stretto_calibrate stretto_decode stretto_image stretto_text)
set_source_files_properties(engine.cc PROPERTIES COMPILE_DEFINITIONS STRETTO_VERSION="${PROJECT_VERSION}")
