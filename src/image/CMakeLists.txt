find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)

stretto_layer(image
  SOURCES data_url.cc decode.cc file_format.cc jpeg.cc orientation.cc png.cc resize.cc
  LINKS stretto_base
  PRIVATE_LINKS JPEG::JPEG PNG::PNG)
