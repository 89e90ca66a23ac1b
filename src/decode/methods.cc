// From a request's settings to its decoder.

#include "decode/decoder.h"
#include "decode/diffusion/canvas_diffusion.h"
#include "decode/diffusion/masked_diffusion.h"
#include "decode/speculative/speculation.h"

namespace stretto {

std::unique_ptr<Drafter> make_drafter(const DrafterContext& context) {
  switch (context.sequence.settings().speculation.kind) {
    case DraftKind::kNone: return nullptr;
    case DraftKind::kNgram: return make_ngram_drafter(context);
    case DraftKind::kSelf: return make_self_drafter(context);
    default: return make_model_drafter(context);
  }
}

std::unique_ptr<Decoder> make_decoder(const DecodeContext& context, Sequence& sequence) {
  switch (sequence.settings().method) {
    case Method::kAutoregressive: return std::make_unique<SpeculativeDecoder>(context, sequence, make_drafter);
    case Method::kMaskedDiffusion: return make_masked_decoder(context, sequence);
    case Method::kCanvasDiffusion: return make_standard_denoiser(context, sequence);
    case Method::kTurboDiffusion: return make_turbo_denoiser(context, sequence);
  }
  return nullptr;
}

}  // namespace stretto
