// Which of the GGUF files in a folder or repository make up the model that is asked for.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/formats/tensor_files.h"

namespace stretto::gguf {

bool has_extension(std::string_view path);

// Whether these files hold a model in GGUF and in no other format.
bool is_only_format(const FileNames& paths);

// Without the folder, the part's number and the extension.
std::string model_name(std::string_view path);

// All parts of a split file, in order, from the path of any one of them. A whole file is its own only part.
std::vector<std::string> parts_of(const std::string& path);

// The parts of the model that `wanted` names: a file, or a quantization such as Q4_K_M in any case. If it is empty,
// that is the only model, or else Q4_K_M. Throws, listing the models that `where` has, unless exactly one fits.
std::vector<std::string> choose_model(const FileNames& paths, std::string_view wanted, std::string_view where);

}  // namespace stretto::gguf
