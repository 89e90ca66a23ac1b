#include <cstddef>
#include <cstdint>

#include "check_tensors.h"
#include "checkpoint/formats/torch/archive.h"
#include "checkpoint/formats/torch/pickle.h"
#include "stretto/error.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::span bytes = std::as_bytes(std::span(data, size));
  try {
    // A bare pickle, which a fuzzer reaches far sooner than one inside an archive.
    if (size == 0 || data[0] != 'P') stretto::parse_pickle(bytes, "input");
    stretto::check_tensors(stretto::parse_torch_archive(bytes, "input"), bytes);
  } catch (const stretto::Error&) {
    return 0;
  }
  return 0;
}
