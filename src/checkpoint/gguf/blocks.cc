#include "checkpoint/gguf/blocks.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/floats.h"
#include "checkpoint/planes.h"

namespace stretto::gguf {
namespace {

float f16_at(const uint8_t* bytes) { return from_f16(bytes[0] | bytes[1] << 8); }

// Every type stores its codes' bits in runs of `kRun` bytes: the bytes' lowest `kBits` bits belong to the first `kRun`
// codes, the next bits to the codes after those, and so on. This puts them in `kCount` codes, from bit `kPosition` up.
template <int kCount, int kRun, int kBits, int kPosition = 0>
void read_bits(const uint8_t* __restrict bytes, uint8_t* __restrict codes) {
  for (int done = 0; done < kCount; bytes += kRun) {
    for (int shift = 0; shift < 8; shift += kBits, done += kRun) {
      for (int i = 0; i < kRun; ++i) {
        const auto bits = static_cast<uint8_t>((bytes[i] >> shift & ((1 << kBits) - 1)) << kPosition);
        codes[done + i] = kPosition == 0 ? bits : codes[done + i] | bits;
      }
    }
  }
}

// w = scale * (code - zero_point). Zero points are powers of two, so the bias rounds to F16 exactly as the scale does.
void set_symmetric(UnpackedBlock& out, int group, float scale, float zero_point) {
  out.scales[group] = from_f16(to_f16(scale));
  out.biases[group] = -zero_point * out.scales[group];
}

// Each layout is given in the order of its bytes. `d` and `m` are F16.

// d, 32 x 4 bits.
void unpack_q4_0(const uint8_t* block, UnpackedBlock& out) {
  set_symmetric(out, 0, f16_at(block), 8);
  read_bits<32, 16, 4>(block + 2, out.codes);
}

// d, m, 32 x 4 bits.
void unpack_q4_1(const uint8_t* block, UnpackedBlock& out) {
  out.scales[0] = f16_at(block);
  out.biases[0] = f16_at(block + 2);
  read_bits<32, 16, 4>(block + 4, out.codes);
}

// d, 32 high bits, 32 x 4 low bits.
void unpack_q5_0(const uint8_t* block, UnpackedBlock& out) {
  set_symmetric(out, 0, f16_at(block), 16);
  read_bits<32, 16, 4>(block + 6, out.codes);
  read_bits<32, 1, 1, 4>(block + 2, out.codes);
}

// d, m, 32 high bits, 32 x 4 low bits.
void unpack_q5_1(const uint8_t* block, UnpackedBlock& out) {
  out.scales[0] = f16_at(block);
  out.biases[0] = f16_at(block + 2);
  read_bits<32, 16, 4>(block + 8, out.codes);
  read_bits<32, 1, 1, 4>(block + 4, out.codes);
}

// d, 32 signed bytes.
void unpack_q8_0(const uint8_t* block, UnpackedBlock& out) {
  set_symmetric(out, 0, f16_at(block), 128);
  for (int i = 0; i < 32; ++i) out.codes[i] = block[2 + i] ^ 0x80;
}

// 16 x (4 bits of scale, 4 bits of minimum), 256 x 2 bits, d, m.
void unpack_q2_k(const uint8_t* block, UnpackedBlock& out) {
  const float scale_step = f16_at(block + 80);
  const float minimum_step = f16_at(block + 82);
  for (int group = 0; group < 16; ++group) {
    out.scales[group] = scale_step * static_cast<float>(block[group] & 15);
    out.biases[group] = -minimum_step * static_cast<float>(block[group] >> 4);
  }
  read_bits<256, 32, 2>(block + 16, out.codes);
}

// 256 high bits, 256 x 2 low bits, 16 x 4 low bits and 16 x 2 high bits of scale, d.
void unpack_q3_k(const uint8_t* block, UnpackedBlock& out) {
  uint8_t scales[16];
  read_bits<16, 8, 4>(block + 96, scales);
  read_bits<16, 4, 2, 4>(block + 104, scales);
  const float step = f16_at(block + 108);
  for (int group = 0; group < 16; ++group) set_symmetric(out, group, step * static_cast<float>(scales[group] - 32), 4);
  read_bits<256, 32, 2>(block + 32, out.codes);
  read_bits<256, 32, 1, 2>(block, out.codes);
}

// d, m, and 12 bytes that hold 8 scales and 8 minima of 6 bits. The first four of each have a byte's low 6 bits. The
// others have those bytes' top 2 bits, above a nibble of the last four bytes.
void read_scales_and_minima(const uint8_t* block, UnpackedBlock& out) {
  const float scale_step = f16_at(block);
  const float minimum_step = f16_at(block + 2);
  const uint8_t* bytes = block + 4;
  for (int i = 0; i < 4; ++i) {
    out.scales[i] = scale_step * static_cast<float>(bytes[i] & 63);
    out.biases[i] = -minimum_step * static_cast<float>(bytes[4 + i] & 63);
    out.scales[4 + i] = scale_step * static_cast<float>((bytes[8 + i] & 15) | bytes[i] >> 6 << 4);
    out.biases[4 + i] = -minimum_step * static_cast<float>(bytes[8 + i] >> 4 | bytes[4 + i] >> 6 << 4);
  }
}

// Those 16 bytes, 256 x 4 bits.
void unpack_q4_k(const uint8_t* block, UnpackedBlock& out) {
  read_scales_and_minima(block, out);
  read_bits<256, 32, 4>(block + 16, out.codes);
}

// Those 16 bytes, 256 high bits, 256 x 4 low bits.
void unpack_q5_k(const uint8_t* block, UnpackedBlock& out) {
  read_scales_and_minima(block, out);
  read_bits<256, 32, 4>(block + 48, out.codes);
  read_bits<256, 32, 1, 4>(block + 16, out.codes);
}

// 256 x 4 low bits, 256 x 2 high bits, 16 signed bytes of scale, d.
void unpack_q6_k(const uint8_t* block, UnpackedBlock& out) {
  const float step = f16_at(block + 208);
  for (int group = 0; group < 16; ++group)
    set_symmetric(out, group, step * static_cast<int8_t>(block[192 + group]), 32);
  read_bits<256, 64, 4>(block, out.codes);
  read_bits<256, 32, 2, 4>(block + 128, out.codes);
}

using enum WeightFormat;

constexpr TensorType kTypes[] = {
    {0, "F32", 1, 4, kF32},
    {1, "F16", 1, 2, kF16},
    {30, "BF16", 1, 2, kBf16},
    {8, "Q8_0", 32, 34, kAffine8, 32, unpack_q8_0, 8, true},
    {2, "Q4_0", 32, 18, kAffine4, 32, unpack_q4_0, 4, true},
    {3, "Q4_1", 32, 20, kAffine4, 32, unpack_q4_1, 4, false},
    {6, "Q5_0", 32, 22, kAffine8, 32, unpack_q5_0, 5, true},
    {7, "Q5_1", 32, 24, kAffine8, 32, unpack_q5_1, 5, false},
    {10, "Q2_K", 256, 84, kAffine4, 16, unpack_q2_k, 2, false},
    {11, "Q3_K", 256, 110, kAffine4, 16, unpack_q3_k, 3, true},
    {12, "Q4_K", 256, 144, kAffine4, 32, unpack_q4_k, 4, false},
    {13, "Q5_K", 256, 176, kAffine8, 32, unpack_q5_k, 5, false},
    {14, "Q6_K", 256, 210, kAffine8, 16, unpack_q6_k, 6, true},
    {.id = 26, .name = "I32", .block_bytes = 4, .integer = true},
    {.id = 27, .name = "I64", .block_bytes = 8, .integer = true},
};

constexpr std::pair<uint32_t, std::string_view> kRefusedTypes[] = {
    {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"}, {20, "IQ4_NL"},
    {21, "IQ3_S"}, {22, "IQ2_S"}, {23, "IQ4_XS"},  {24, "I8"},     {25, "I16"},     {28, "F64"},   {29, "IQ1_M"},
    {34, "TQ1_0"}, {35, "TQ2_0"}, {39, "MXFP4"},   {40, "NVFP4"},  {41, "Q1_0"},    {42, "Q2_0"},  {43, "F8_E4M3"}};

void unpack_row(const TensorType& type, const uint8_t* source, int blocks, uint8_t* __restrict codes,
                uint16_t* __restrict scales, uint16_t* __restrict biases) {
  const int weights = type.block_weights;
  const int groups = weights / type.group_size;
  UnpackedBlock block{};
  for (int i = 0; i < blocks; ++i, source += type.block_bytes) {
    type.unpack(source, block);
    if (type.format == kAffine8) {
      codes = std::copy_n(block.codes, weights, codes);
    } else {
      for (int col = 0; col < weights; col += 2) *codes++ = block.codes[col] | block.codes[col + 1] << 4;
    }
    scales = std::transform(block.scales, block.scales + groups, scales, to_f16);
    biases = std::transform(block.biases, block.biases + groups, biases, to_f16);
  }
}

}  // namespace

const TensorType& tensor_type(uint32_t id, std::string_view what) {
  if (const auto* type = std::ranges::find(kTypes, id, &TensorType::id); type != std::end(kTypes)) return *type;
  const auto* refused = std::ranges::find(kRefusedTypes, id, &std::pair<uint32_t, std::string_view>::first);
  fail(
      "{} has the type {}, which is not supported; use a file in F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1 or Q2_K "
      "to Q6_K",
      what, refused == std::end(kRefusedTypes) ? strformat("number {}", id) : std::string(refused->second));
}

WeightView describe_matrix(const TensorType& type, int rows, int cols) {
  return {
      .format = type.format, .rows = rows, .cols = cols, .group_size = type.group_size, .scale_type = FloatType::kF16};
}

void unpack_matrix(const TensorType& type, const std::function<const std::byte*(int row)>& source_row,
                   WeightView& view) {
  const bool quantized = type.unpack != nullptr;
  const WritableRows values = allocate_plane(view, &WeightView::values);
  const WritableRows scales = quantized ? allocate_plane(view, &WeightView::scales) : WritableRows{};
  const WritableRows biases = quantized ? allocate_plane(view, &WeightView::biases) : WritableRows{};
  for_row_ranges(view, [&](int first, int end) {
    for (int row = first; row < end; ++row) {
      if (quantized) {
        unpack_row(type, reinterpret_cast<const uint8_t*>(source_row(row)), view.cols / type.block_weights,
                   values.row<uint8_t>(row), scales.row<uint16_t>(row), biases.row<uint16_t>(row));
      } else {
        std::memcpy(values.row<std::byte>(row), source_row(row), values.stride);
      }
    }
  });
}

}  // namespace stretto::gguf
