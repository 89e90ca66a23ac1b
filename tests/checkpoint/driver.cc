// checkpoint_driver fetch MODEL [revision=R] [weights=no] [adapter=yes] [cancel_after=BYTES]
//   prints the folder, the name and the weights' size, a line each, and progress on stderr.
// checkpoint_driver matrix FOLDER|GGUF MODULE ROWS COLS
//   writes the dequantized matrix to stdout as F32.
// checkpoint_driver tokenizer GGUF
//   prints the tokenizer.json that the file stands for.
// checkpoint_driver quantize SOURCE TARGET fp8|int8|int4
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "base/dequantize.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/formats/quantization_config.h"
#include "checkpoint/formats/weight_files.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/quantize/quantize.h"

namespace stretto {
namespace {

using Arguments = std::vector<std::string>;

void fetch(const Arguments& arguments) {
  std::map<std::string, std::string> named = {{"cancel_after", std::to_string(UINT64_MAX)}};
  for (const std::string& argument : std::span(arguments).subspan(2)) {
    named[argument.substr(0, argument.find('='))] = argument.substr(argument.find('=') + 1);
  }
  const auto report = [&](std::string_view file, uint64_t done, uint64_t total) {
    std::fputs(strformat("progress {} {} {}\n", file, done, total).c_str(), stderr);
    if (done > std::stoull(named["cancel_after"])) throw std::runtime_error("cancelled");
  };
  const FetchOptions options{.revision = named["revision"],
                             .weights = named["weights"] != "no",
                             .on_progress = report,
                             .adapter = named["adapter"] == "yes",
                             .adapter_folders = {"linear_spec_lora"}};
  const Checkpoint found = fetch_checkpoint(arguments.at(1), options);
  std::puts(strformat("{}\n{}\n{}", found.folder.string(), found.name, found.weight_bytes).c_str());
}

void print_matrix(const Arguments& arguments) {
  const Checkpoint found = fetch_checkpoint(arguments.at(1), {});
  const auto weights = found.gguf
                           ? gguf::open_weights(found.gguf, gguf::make_config(*found.gguf), WeightDetail::kValues)
                           : open_weights(found.folder, load_model_config(found.folder));
  const WeightView view = weights->matrix(arguments.at(2), std::stoi(arguments.at(3)), std::stoi(arguments.at(4)));
  std::vector<float> values(view.cols);
  for (int row = 0; row < view.rows; ++row) {
    dequantize_row(view, row, values);
    std::fwrite(values.data(), sizeof(float), values.size(), stdout);
  }
}

void print_tokenizer(const Arguments& arguments) {
  std::puts(gguf::make_tokenizer_json(*fetch_checkpoint(arguments.at(1), {}).gguf).c_str());
}

void quantize(const Arguments& arguments) {
  const std::map<std::string, WeightFormat> formats = {
      {"fp8", WeightFormat::kFp8}, {"int8", WeightFormat::kAffine8}, {"int4", WeightFormat::kAffine4}};
  write_quantized(arguments.at(1), arguments.at(2), formats.at(arguments.at(3)), {});
}

}  // namespace
}  // namespace stretto

int main(int argc, char** argv) try {
  const stretto::Arguments arguments(argv + 1, argv + argc);
  const std::map<std::string, void (*)(const stretto::Arguments&)> commands = {{"fetch", stretto::fetch},
                                                                               {"matrix", stretto::print_matrix},
                                                                               {"tokenizer", stretto::print_tokenizer},
                                                                               {"quantize", stretto::quantize}};
  commands.at(arguments.at(0))(arguments);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
