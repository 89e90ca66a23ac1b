// What a checkpoint's own files say about generation.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/config.h"
#include "engine/text_files.h"
#include "models/target.h"

namespace stretto {

struct CheckpointDefaults {
  Json options;  // Request options, by name.
  std::vector<Token> stop_tokens;
  std::vector<std::string> stop_strings;
  std::vector<Token> suppressed;        // Never picked.
  std::vector<Token> suppressed_first;  // Not picked as the first token of a reply.
  int max_tokens = 0;                   // As in ServedModel.
  int max_image_cells = 0;              // 0 is the vision tower's.
};

struct CheckpointConfigs {
  Config model;
  Config generation;  // Empty if the checkpoint lacks the file, as is the processor's.
  Config processor;
};

// Warns of the keys of the generation config that would change the text in transformers, and have no effect here.
CheckpointDefaults read_checkpoint_defaults(const TargetTraits& traits, const CheckpointConfigs& configs,
                                            const TextFiles& text);

}  // namespace stretto
