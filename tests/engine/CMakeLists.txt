stretto_test(engine SOURCES decode_test.cc scheduler_test.cc LINKS stretto_engine)
