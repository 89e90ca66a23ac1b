#include <cstddef>
#include <cstdint>

#include "check_tensors.h"
#include "checkpoint/formats/safetensors.h"
#include "stretto/error.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::span bytes = std::as_bytes(std::span(data, size));
  try {
    stretto::check_tensors(stretto::parse_safetensors(bytes, "input"), bytes);
  } catch (const stretto::Error&) {
    return 0;
  }
  return 0;
}
