file(GLOB sources CONFIGURE_DEPENDS *.cc)
stretto_test(engine SOURCES ${sources} LINKS stretto_engine)
