// Streams one reply: stream_cpp MODEL

#include <stretto/engine.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: stream_cpp MODEL\n";
    return 2;
  }
  try {
    stretto::Engine engine({.model = argv[1]});
    stretto::Generation generation =
        engine.submit(R"({"messages": [{"role": "user", "content": "Count from 3 to 9."}], "max_tokens": 64})");
    while (const auto event = generation.next()) std::cout << event->added.text << std::flush;
    std::cout << '\n' << stretto::to_string(generation.result().finish_reason) << '\n';
  } catch (const stretto::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
