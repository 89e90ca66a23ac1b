stretto_test(models SOURCES activations_test.cc ../backend/harness.cc LINKS stretto_models stretto_backend stretto_image)
