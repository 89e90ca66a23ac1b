stretto_layer(calibrate LINKS stretto_backend stretto_checkpoint stretto_models)
# So that the loops over a row are vectorized.
set_source_files_properties(rounding.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
