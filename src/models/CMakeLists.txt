stretto_layer(models LINKS stretto_runtime)
