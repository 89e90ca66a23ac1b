#pragma once

#include <string>
#include <variant>
#include <vector>

#include "text/bpe/pattern.h"
#include "text/marked_text.h"

namespace stretto::bpe {

struct Normalizer {
  struct UnicodeForm {
    bool compose;        // NFC and NFKC.
    bool compatibility;  // NFKC and NFKD.
  };
  struct Prepend {
    std::string text;
  };
  struct Replace {
    Pattern pattern;
    std::string content;
  };
  struct Strip {
    bool left;
    bool right;
  };
  using Step = std::variant<UnicodeForm, Prepend, Replace, Strip>;

  // Whatever replaces untrusted bytes is untrusted.
  MarkedText normalize(MarkedText text) const;

  std::vector<Step> steps;
};

}  // namespace stretto::bpe
