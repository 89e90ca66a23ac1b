// The options of a request, for front ends that turn them into flags, keywords or a reference page.
#pragma once

#include <string>
#include <vector>

namespace stretto {

enum class OptionType {
  kBoolean,
  kInteger,
  kNumber,  // Some also take null or a list; their help says so.
  kString,
  kStrings,  // A string or a list of them.
  kJson,
};

struct OptionInfo {
  std::string name;  // In snake_case.
  OptionType type = OptionType::kJson;
  std::string group;     // "Sampling", "Nemotron diffusion".
  std::string fallback;  // The default, in words.
  std::string range;     // "0 to 1", "auto, fixed or adaptive"; may be empty.
  std::string help;
};

// Every option but the three inputs: `messages`, `prompt` and `prompt_token_ids`.
const std::vector<OptionInfo>& request_options();

}  // namespace stretto
