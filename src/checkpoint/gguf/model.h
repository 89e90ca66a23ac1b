// A GGUF model, presented as the files of the checkpoint that it was converted from. Families need not know of GGUF.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/file.h"
#include "checkpoint/gguf/header.h"
#include "checkpoint/weights.h"

namespace stretto::gguf {

// The beginning of a file that has not been downloaded: at least its header.
struct FileStart {
  std::string name;
  std::string bytes;
  uint64_t file_bytes = 0;
};

// One file, or the parts of a split one in order.
class Model {
 public:
  explicit Model(std::span<const std::filesystem::path> parts);
  explicit Model(std::vector<FileStart> parts);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  // The first part's metadata, and the tensors of all parts.
  const Header& header() const { return header_; }
  const std::string& name() const { return header_.metadata.name(); }
  bool is_quantized() const;

  // How much smaller than their WeightViews the matrices are where codes of 5 or 6 bits take 6, and biases that follow
  // from the scales are left out.
  uint64_t redundant_bytes() const;

  void release_pages() const;

 private:
  void add_part(Header part, int index, int count);

  std::vector<std::unique_ptr<const MappedFile>> files_;
  std::vector<FileStart> starts_;
  Header header_;
};

// model_config.cc: config.json. Throws for an architecture that we do not run.
Config make_config(const Model& model);

// vocabulary.cc: tokenizer.json; tokenizer_config.json, with the special tokens; and generation_config.json, with the
// stop tokens and sampling defaults.
std::string make_tokenizer_json(const Model& model);
Config make_tokenizer_config(const Model& model);
Config make_generation_config(const Model& model);

// model_weights.cc: the tensors, by transformers' names and in its order of rows and columns. `config` is
// make_config's. A model that has only its files' beginnings gives only shapes.
std::unique_ptr<Weights> open_weights(std::shared_ptr<const Model> model, const Config& config, WeightDetail detail);

}  // namespace stretto::gguf
