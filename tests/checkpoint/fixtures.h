#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <vector>

#include "base/dequantize.h"
#include "checkpoint/file.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/formats/weight_files.h"
#include "stretto/error.h"

namespace stretto {

inline std::filesystem::path model_folder(const std::string& name) { return "tests/data/models/" + name; }

inline std::unique_ptr<Weights> open_model(const std::filesystem::path& folder) {
  return open_weights(folder, Config::load(folder / "config.json"));
}

inline std::vector<float> dequantize(const WeightView& view) {
  std::vector<float> values(static_cast<size_t>(view.rows) * view.cols);
  for (int row = 0; row < view.rows; ++row) {
    dequantize_row(view, row, std::span(values).subspan(static_cast<size_t>(row) * view.cols, view.cols));
  }
  return values;
}

// Whether `action` throws an Error of one line that holds `part`.
inline testing::AssertionResult fails_with(const std::function<void()>& action, std::string_view part) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    return testing::AssertionResult(message.find(part) != message.npos && message.find('\n') == message.npos)
           << "the message is: " << message;
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

struct TestTensor {
  template <class T>
  TestTensor(std::string name, DType type, Shape shape, const std::vector<T>& values)
      : declaration{std::move(name), type, std::move(shape)}, bytes(as_text(std::as_bytes(std::span(values)))) {}

  TensorDeclaration declaration;
  std::string bytes;
};

// A test with an empty folder of its own.
class FolderTest : public testing::Test {
 protected:
  void SetUp() override { make_folders(folder); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  void save(const std::vector<TestTensor>& tensors, const std::string& file = "model.safetensors") const {
    std::vector<TensorDeclaration> declarations;
    declarations.reserve(tensors.size());
    for (const TestTensor& tensor : tensors) declarations.push_back(tensor.declaration);
    SafetensorsWriter writer(folder / file, declarations);
    for (const TestTensor& tensor : tensors)
      writer.append(tensor.declaration.name, std::as_bytes(std::span(tensor.bytes)));
    writer.finish();
  }

  std::unique_ptr<Weights> open(std::string_view config = "{}") const {
    return open_weights(folder, Config::parse(config, "config.json"));
  }

  const std::filesystem::path folder = temporary_beside(std::filesystem::temp_directory_path() / "stretto");
};

}  // namespace stretto

#define EXPECT_FAILS(statement, part) EXPECT_TRUE(fails_with([&] { statement; }, part))
