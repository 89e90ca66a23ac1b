find_package(GIF REQUIRED)
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_library(STRETTO_WEBPDEMUX_LIBRARY webpdemux REQUIRED)
find_library(STRETTO_WEBP_LIBRARY webp REQUIRED)
find_path(STRETTO_WEBP_INCLUDE webp/demux.h REQUIRED)

stretto_layer(image
  LINKS stretto_base
  PRIVATE_LINKS GIF::GIF JPEG::JPEG PNG::PNG ${STRETTO_WEBPDEMUX_LIBRARY} ${STRETTO_WEBP_LIBRARY})
target_include_directories(stretto_image SYSTEM PRIVATE ${STRETTO_WEBP_INCLUDE})
