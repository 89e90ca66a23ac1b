file(GLOB sources CONFIGURE_DEPENDS *.cc)
stretto_test(backend SOURCES ${sources} LINKS stretto_backend)
