// Puts the image layer between stdin and stdout, for test_image.py. Images come out as PPM.
//
//   image_driver decode | resize WIDTH HEIGHT | fit | from-url | to-url

#include <iostream>
#include <iterator>
#include <string>

#include "image/data_url.h"
#include "image/image.h"
#include "stretto/error.h"

namespace stretto {
namespace {

template <class Bytes>
void write_bytes(const Bytes& bytes) {
  std::cout.write(reinterpret_cast<const char*>(bytes.data()), static_cast<std::streamsize>(bytes.size()));
}

void write_ppm(const Image& image) {
  std::cout << "P6 " << image.width << ' ' << image.height << " 255\n";
  write_bytes(image.rgb);
}

// A line in, "width height max_cells", gives a line out, "width height".
void fit_lines() {
  for (int width, height, max_cells; std::cin >> width >> height >> max_cells;) {
    const ImageSize size = fit_to_budget(width, height, max_cells, 48);
    std::cout << size.width << ' ' << size.height << '\n';
  }
}

void run(const std::vector<std::string>& arguments) {
  const std::string& command = arguments.at(0);
  if (command == "fit") return fit_lines();
  const std::string input(std::istreambuf_iterator<char>(std::cin), {});
  const auto bytes = std::as_bytes(std::span(input));
  if (command == "decode") write_ppm(decode_image(bytes));
  if (command == "from-url") write_bytes(decode_data_url(input));
  if (command == "to-url") write_bytes(make_data_url(bytes));
  if (command == "resize") {
    write_ppm(resize_bicubic(decode_image(bytes), std::stoi(arguments.at(1)), std::stoi(arguments.at(2))));
  }
}

}  // namespace
}  // namespace stretto

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  try {
    stretto::run({argv + 1, argv + argc});
  } catch (const stretto::Error& error) {
    std::cerr << error.what() << '\n';
    return error.kind() == stretto::ErrorKind::kInvalidArgument ? 2 : 1;
  }
}
