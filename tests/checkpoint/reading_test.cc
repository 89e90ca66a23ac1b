#include <random>
#include <utility>

#include "base/floats.h"
#include "base/format.h"
#include "checkpoint/fixtures.h"
#include "checkpoint/formats/tensor_files.h"
#include "checkpoint/formats/torch/archive.h"
#include "checkpoint/formats/torch/pickle.h"
#include "fuzz/check_tensors.h"

namespace stretto {
namespace {

using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;
using Files = FolderTest;

std::string contents(const std::filesystem::path& file) { return std::string(as_text(MappedFile(file).bytes())); }

std::string safetensors(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + std::string(data_bytes, '\0');
}

TEST(Config, ReadsValuesAsPeopleWriteThem) {
  const Config config = Config::parse(R"({"a": 16.0, "b": 1e3, "none": null, "ids": 7, "nan": NaN, "text": "\"NaN",
                                          "limit": -Infinity, "inner": {"ids": [1, 2.0]}})",
                                      "config.json");
  EXPECT_EQ(config.size("a"), 16);
  EXPECT_EQ(config.get<int>("b"), 1000);
  EXPECT_EQ(config.size("none", 5), 5);
  EXPECT_TRUE(config.is_null("none") && !config.is_null("absent") && !config.is_null("a"));
  EXPECT_EQ(config.get<std::vector<int>>("ids"), std::vector{7});
  EXPECT_EQ(config.child("inner").get<std::vector<int>>("ids"), (std::vector{1, 2}));
  EXPECT_EQ(config.get<std::string>("text"), "\"NaN");
  EXPECT_LT(config.get<double>("limit"), -1e308);
  EXPECT_FAILS(config.get<double>("nan"), "nan is \"NaN\", but must be a number");
}

TEST(Config, NamesTheFileAndTheKey) {
  const Config config = Config::parse(R"({"half": 1.5, "huge": 1e10, "inner": {"zero": 0}})", "config.json");
  EXPECT_FAILS(config.get<int>("half"), "config.json: half is 1.5, but must be an integer");
  EXPECT_FAILS(config.get<int>("huge"), "32 bits");
  EXPECT_FAILS(config.child("half"), "must be an object");
  EXPECT_FAILS(config.child("inner").size("zero"), "config.json: inner: zero is 0, but must be from 1");
  EXPECT_FAILS(config.get<bool>("absent"), "config.json has no absent");
  EXPECT_FAILS(Config::parse("[]", "config.json"), "must hold a JSON object");
}

TEST(Floats, NarrowingRoundsToTheNearestAndTiesToEven) {
  const auto check = [](auto widen, auto narrow, int largest) {
    for (int code = 0; code < largest; ++code) {
      const float middle = (widen(code) + widen(code + 1)) / 2;
      ASSERT_EQ(narrow(widen(code)), code);
      ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), code);
      ASSERT_EQ(narrow(middle), code + code % 2);
      ASSERT_EQ(widen(narrow(-std::nextafter(middle, INFINITY))), -widen(code + 1));
    }
  };
  check(from_e4m3, to_e4m3, 0x7E);
  check(from_f16, to_f16, 0x7BFF);
  check(from_bf16, to_bf16, 0x7E00);
  EXPECT_EQ(from_e4m3(1), 0x1p-9F);
  EXPECT_EQ(from_e4m3(to_e4m3(1e9F)), 448);
  EXPECT_EQ(from_f16(1), 0x1p-24F);
  EXPECT_EQ(from_f16(0xFC00), -INFINITY);
}

TEST_F(Files, ReadsShardsAndAccountsForEveryTensor) {
  save({{"a.weight", DType::kF32, {2, 2}, Floats{1, 2, 3, 4}}, {"a.input_scale", DType::kF32, {}, Floats{1}}},
       "1.safetensors");
  save({{"stack", DType::kF16, {2, 1, 1}, std::vector<uint16_t>{0x3C00, 0xC000}},
        {"norm", DType::kBf16, {1}, std::vector<uint16_t>{0x3F00}},
        {"map", DType::kI32, {2}, std::vector{-1, 5}}},
       "2.safetensors");
  write_file(folder / "consolidated.safetensors", "not read");
  write_file(folder / "model.safetensors.index.json",
             R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})");
  auto weights = open();
  EXPECT_TRUE(weights->has("norm") && weights->has_prefix("a.") && !weights->has("a") && !weights->has_prefix("b"));
  EXPECT_FAILS(weights->check_all_used(), "a.weight, map, norm, and 1 more");
  EXPECT_FAILS(weights->matrix("a", 4, 1), "a.weight has the shape [2, 2], but config.json calls for [4, 1]");
  EXPECT_FAILS(weights->matrix("b", 1, 1), "has no tensor b.weight");
  EXPECT_FAILS(weights->integers("norm", 1), "has the type BF16");
  EXPECT_EQ(dequantize(weights->stack("stack", 2, 1, 1)), (Floats{1, -2}));
  EXPECT_EQ(weights->floats("norm", {1}), Floats{0.5});
  weights->skip([](std::string_view tensor) { return tensor == "map"; });
  weights->check_all_used();
  EXPECT_EQ(weights->integers("map", 2), (std::vector<int64_t>{-1, 5}));

  const WeightView view = weights->matrix("a", 2, 2);
  weights->release_pages();
  weights.reset();
  EXPECT_EQ(dequantize(view), (Floats{1, 2, 3, 4}));
}

TEST_F(Files, NamesWhatIsWrongWithAFolder) {
  EXPECT_FAILS(open(), "has no weights");
  save({{"lora", DType::kU8, {1}, Bytes{1}}}, "adapter_model.safetensors");
  EXPECT_FAILS(open(), "has no weights");
  const auto index = [&](const char* shard) {
    write_file(folder / "model.safetensors.index.json",
               strformat(R"({{"weight_map": {{"a": "1.safetensors", "b": "{}"}}}})", shard));
  };
  save({{"a", DType::kU8, {1}, Bytes{1}}}, "1.safetensors");
  for (const char* outside : {"../2.safetensors", "/2.safetensors", "x/../../2", ""}) {
    index(outside);
    EXPECT_FAILS(open(), "not a file inside its folder");
  }
  index("2.safetensors");
  EXPECT_FAILS(open(), "2.safetensors is missing");
  save({{"a", DType::kU8, {1}, Bytes{1}}}, "2.safetensors");
  EXPECT_FAILS(open(), "repeats tensor a");
}

TEST_F(Files, NamesWhatIsWrongWithAFile) {
  const auto one = [](const char* type, const char* shape, const char* offsets, size_t data_bytes) {
    return safetensors(
        strformat(R"({{"a\n": {{"dtype": "{}", "shape": {}, "data_offsets": {}}}}})", type, shape, offsets),
        data_bytes);
  };
  const std::string entry = R"({"dtype": "U8", "shape": [2], "data_offsets": [0, 2]})";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "only 0 bytes"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"GGUF\3", "GGUF"},
      {"<!DOCTYPE html>", "not a safetensors file"},
      {std::string(8, '\xFF') + "{}", "header larger than"},
      {safetensors("{    }", 0).substr(0, 10), "ends inside its header"},
      {safetensors("{,", 0), "not valid JSON"},
      {safetensors(R"({"a": 1})", 0), "needs a dtype"},
      {one("F32", "[-1]", "[0, 4]", 4), "needs a dtype"},
      {one("C64", "[1]", "[0, 8]", 8), "unsupported type C64"},
      {one("F32", "[2]", "[0, 8]", 7), "truncated"},
      {one("F32", "[2]", "[8, 0]", 8), "do not fit"},
      {one("F32", "[4294967296, 4294967296]", "[0, 0]", 0), "do not fit"},
      {one("F32", "[2]", "[0, 8]", 9), "leave bytes unused"},
      {safetensors(strformat(R"({{"a": {0}, "b": {0}}})", entry), 2), "overlap"}};
  for (const auto& [bytes, message] : cases) {
    write_file(folder / "model.safetensors", bytes);
    EXPECT_FAILS(open(), message);
  }
}

TEST_F(Files, ReadsAffineCodesOfEveryWidth) {
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    Bytes packed(64 * bits / 8);
    Floats expected;
    for (int i = 0; i < 64; ++i) {
      const int code = (i * 37 + 5) % (1 << bits);
      for (int bit = 0; bit < bits; ++bit) packed[(i * bits + bit) / 8] |= (code >> bit & 1) << (i * bits + bit) % 8;
      expected.push_back(i < 32 ? 0.5F * code - 1 : 2.0F * code + 3);
    }
    save({{"m.weight", DType::kU32, {2, bits}, packed},
          {"m.scales", DType::kF32, {2, 1}, Floats{0.5, 2}},
          {"m.biases", DType::kF32, {2, 1}, Floats{-1, 3}}});
    const auto weights = open(strformat(
        R"({{"quantization": {{"bits": 4, "group_size": 64, "m": {{"bits": {}, "group_size": 32}}}}}})", bits));
    EXPECT_EQ(dequantize(weights->matrix("m", 2, 32)), expected) << bits;
    EXPECT_FAILS(weights->matrix("m", 2, 64), "has the shape");
    EXPECT_EQ(dequantize(open(R"({"quantization": {"bits": 4, "group_size": 64}})")->matrix("m", 2, 32)), expected);
  }
  EXPECT_FAILS(open()->matrix("m", 2, 32), "no quantization settings");
}

TEST_F(Files, ReadsFp8AndNvfp4) {
  const Bytes fp8 = {0x38, 0xC0};  // 1, -2.
  const Bytes fp4(8, 0xF1);        // 0.5, -6.
  save({{"channel.weight", DType::kE4m3, {2, 1}, fp8},
        {"channel.weight_scale", DType::kF32, {2, 1}, Floats{3, 5}},
        {"tensor.weight", DType::kE4m3, {2, 1}, fp8},
        {"tensor.weight_scale", DType::kF32, {}, Floats{3}},
        {"modelopt.weight", DType::kU8, {1, 8}, fp4},
        {"modelopt.weight_scale", DType::kE4m3, {1, 1}, Bytes{0x40}},
        {"modelopt.weight_scale_2", DType::kF32, {}, Floats{4}},
        {"packed.weight_packed", DType::kU8, {1, 8}, fp4},
        {"packed.weight_scale", DType::kE4m3, {1, 1}, Bytes{0x40}},
        {"packed.weight_global_scale", DType::kF32, {1}, Floats{0.25}}});
  const auto weights = open();
  EXPECT_EQ(dequantize(weights->matrix("channel", 2, 1)), (Floats{3, -10}));
  EXPECT_EQ(dequantize(weights->matrix("tensor", 2, 1)), (Floats{3, -6}));
  Floats expected;
  for (int i = 0; i < 8; ++i) expected.insert(expected.end(), {4, -48});
  EXPECT_EQ(dequantize(weights->matrix("modelopt", 1, 16)), expected);
  EXPECT_EQ(dequantize(weights->matrix("packed", 1, 16)), expected);
  weights->check_all_used();
}

TEST_F(Files, ReadsTheScalesOfAStackOfFp8Matrices) {
  const Bytes ones(size_t{2} * 3 * 256, 0x38);
  save({{"tiles", DType::kE4m3, {2, 3, 256}, ones},
        {"tiles_scale_inv", DType::kE8m0, {2, 2, 2}, Bytes{127, 128, 129, 130, 126, 125, 124, 123}},
        {"whole", DType::kE4m3, {2, 3, 256}, ones},
        {"whole_scale_inv", DType::kF32, {2, 1, 1}, Floats{3, 5}}});
  const auto weights = open(R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 128]}})");
  const auto first_of_each_group = [&](const std::string& module) {
    const Floats all = dequantize(weights->stack(module, 2, 3, 256));
    Floats firsts;
    for (size_t i = 0; i < all.size(); i += 128) firsts.push_back(all[i]);
    return firsts;
  };
  EXPECT_EQ(first_of_each_group("tiles"), (Floats{1, 2, 1, 2, 4, 8, 0.5, 0.25, 0.5, 0.25, 0.125, 0.0625}));
  EXPECT_EQ(first_of_each_group("whole"), (Floats{3, 3, 3, 3, 3, 3, 5, 5, 5, 5, 5, 5}));
}

TEST_F(Files, SkipsTheScalesOfActivationsAndOfTheCacheButNoOthers) {
  const auto check = [&](const std::string& name) {
    save({{"m." + name, DType::kF32, {}, Floats{1}}});
    open()->check_all_used();
  };
  for (const char* name : {"input_scale", "input_zero_point", "input_global_scale", "input_scale_ub",
                           "activation_scale", "output_zero_point", "kv_scale", "k_scale", "v_zero_point", "q_scale",
                           "prob_scale", "gate_up_proj_activation_scale", "input_quantizer._amax", "k_proj.k_bias"}) {
    EXPECT_NO_THROW(check(name)) << name;
  }
  for (const char* name : {"weight_scale", "pre_quant_scale", "per_expert_scale", "down_proj_scale_inv", "scale"}) {
    EXPECT_FAILS(check(name), name);
  }
}

TEST_F(Files, RefusesOtherQuantizationByName) {
  const auto compressed = [](const std::string& weights) {
    return R"("quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {)" + weights + "}}}";
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("quant_method": "gptq", "checkpoint_format": "marlin")", "GPTQ marlin"},
      {R"("quant_method": "awq", "version": "gemv")", "AWQ gemv"},
      {R"("quant_method": "hqq")", "hqq"},
      {R"("load_in_4bit": true)", "bitsandbytes"},
      {R"("quant_method": "fp8", "fmt": "e5m2")", "FP8 e5m2"},
      {R"("quant_method": "modelopt", "quant_algo": "W4A8_AWQ")", "ModelOpt W4A8_AWQ"},
      {R"("bits": 4, "group_size": 32, "mode": "mxfp4")", "MLX mxfp4"},
      {compressed(R"("type": "int", "num_bits": 1)"), "compressed-tensors int1"},
      {compressed(R"("type": "float", "num_bits": 8, "group_size": 32)"), "mxfp8"},
      {compressed(R"("type": "float", "num_bits": 4, "group_size": 32)"), "mxfp4"}};
  for (const auto& [scheme, name] : cases) {
    const std::string config = R"({"quantization_config": {)" + scheme + "}}";
    const std::string message = name + " quantization is not supported";
    EXPECT_FAILS(open(config), message);
  }
}

TEST(Torch, ReadsWhatTheSafetensorsCopyHolds) {
  const TensorFiles pickled = TensorFiles::open(model_folder("qwen3-eagle3-bin"));
  const TensorFiles plain = TensorFiles::open(model_folder("qwen3-eagle3"));
  ASSERT_EQ(pickled.tensors.size(), plain.tensors.size());
  for (const auto& [name, expected] : plain.tensors) {
    const Tensor& tensor = pickled.tensors.at(name);
    ASSERT_EQ(tensor.shape, expected.shape) << name;
    const auto type = float_type(tensor.type);
    const auto expected_type = float_type(expected.type);
    if (!type || !expected_type) {
      EXPECT_EQ(as_text(tensor.bytes), as_text(expected.bytes)) << name;
      continue;
    }
    for (size_t i = 0; i < tensor.bytes.size() / float_bytes(*type); ++i) {
      // One copy is F16, whose smallest step is 2^-24.
      ASSERT_NEAR(load_float(*type, tensor.bytes.data(), i), load_float(*expected_type, expected.bytes.data(), i),
                  0x1p-25);
    }
  }
}

TEST_F(Files, RefusesPicklesThatAreNotTensors) {
  const std::string good = contents(model_folder("qwen3-eagle3-bin") / "pytorch_model.bin");
  const auto replaced = [&](std::string_view from, std::string_view to) {
    return std::string(good).replace(good.find(from), from.size(), to);
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {replaced("torch._utils\n_rebuild_tensor_v2", "some_package\nsome_function_name"), "asks for some_package.some_"},
      {replaced("HalfStorage", "LongStorage"), "not a well-formed"},
      {replaced("little", "big   "), "not little-endian"},
      {good.substr(0, good.size() / 2), "truncated"},
      {"\x80\x02", "before 1.6"}};
  for (const auto& [bytes, message] : cases) {
    write_file(folder / "pytorch_model.bin", bytes);
    EXPECT_FAILS(open(), message);
  }
  const std::string endless(5'000'000, '(');
  EXPECT_FAILS(parse_pickle(std::as_bytes(std::span(endless)), "file"), "instructions");
}

TEST(Parsers, ReturnSoundTensorsOrAnErrorForDamagedFiles) {
  constexpr size_t kEdgeBytes = 1500;  // The metadata lies at the two ends.
  std::mt19937 random(1);
  for (const auto& [file, parse] : {std::pair("qwen3-eagle3/model.safetensors", &parse_safetensors),
                                    std::pair("qwen3-eagle3-bin/pytorch_model.bin", &parse_torch_archive)}) {
    std::string bytes = contents(model_folder(file));
    const auto view = std::as_bytes(std::span(bytes));
    int refused = 0;
    for (int trial = 0; trial < 3000; ++trial) {
      char& byte = bytes[trial % 2 ? random() % kEdgeBytes : bytes.size() - 1 - random() % kEdgeBytes];
      const char original = std::exchange(byte, static_cast<char>(random()));
      refused += fails_with([&, parse = parse] { check_tensors(parse(view, "file"), view); }, "file") ? 1 : 0;
      byte = original;
    }
    EXPECT_GT(refused, 500);
  }
}

}  // namespace
}  // namespace stretto
