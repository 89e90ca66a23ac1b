stretto_layer(cache SOURCES block_pool.cc prefix_cache.cc sequence_cache.cc LINKS stretto_base)
