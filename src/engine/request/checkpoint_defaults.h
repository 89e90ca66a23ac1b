// What a checkpoint's own files say about generation.
#pragma once

#include <vector>

#include "base/json.h"
#include "checkpoint/config.h"
#include "models/family.h"

namespace stretto {

struct CheckpointDefaults {
  Json options;  // Request options, by name.
  std::vector<Token> stop_tokens;
  int max_tokens = 0;       // As in ServedModel.
  int max_image_cells = 0;  // 0 is the vision tower's.
};

struct CheckpointConfigs {
  Config model;
  Config generation;  // Empty if the checkpoint lacks the file, as is the processor's.
  Config processor;
  Token tokenizer_eos = kNoToken;
};

CheckpointDefaults read_checkpoint_defaults(const Family& family, const CheckpointConfigs& configs);

}  // namespace stretto
