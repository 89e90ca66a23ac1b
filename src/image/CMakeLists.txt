find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)

stretto_layer(image
  LINKS stretto_base
  PRIVATE_LINKS JPEG::JPEG PNG::PNG)
