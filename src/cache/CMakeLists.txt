stretto_layer(cache LINKS stretto_base)
