// The public API's JSON entry points, over EngineCore.
#include "stretto/engine.h"

#include "base/error.h"
#include "base/json.h"
#include "engine/engine_core.h"

namespace stretto {
namespace {

constexpr size_t kMaxRequestBytes = size_t{256} << 20;

Json parse_request(std::string_view request) {
  if (request.size() > kMaxRequestBytes) reject("the request is larger than {}", format_bytes(kMaxRequestBytes));
  return parse_json(request, "the request", ErrorKind::kInvalidArgument);
}

}  // namespace

struct Engine::Parts : EngineCore {
  using EngineCore::EngineCore;
};

Engine::Engine(const EngineOptions& options) : parts_(std::make_unique<Parts>(options)) {}
Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;
Engine::~Engine() = default;

Generation Engine::submit(std::string_view request) {
  const Request read = parts_->read(parse_request(request));
  return std::move(parts_->submit({&read, 1}).front());
}

std::vector<int32_t> Engine::tokenize(std::string_view request) const {
  return parts_->tokenize(parts_->read(parse_request(request)));
}

std::string Engine::detokenize(std::span<const int32_t> tokens) const { return parts_->detokenize(tokens); }
std::string_view Engine::token_bytes(int32_t token) const { return parts_->token_bytes(token); }
const ModelInfo& Engine::info() const { return parts_->info(); }
EngineLoad Engine::load() const { return parts_->load(); }

std::string to_json(const ModelInfo& info) {
  return dump_json({{"name", info.name},
                    {"family", info.family},
                    {"methods", info.methods},
                    {"device", info.device},
                    {"layers", info.layers},
                    {"hidden_size", info.hidden_size},
                    {"vocab_size", info.vocab_size},
                    {"max_context", info.max_context},
                    {"takes_images", info.takes_images},
                    {"parameters", info.parameters},
                    {"weight_bytes", info.weight_bytes},
                    {"cache_bytes_per_token", info.cache_bytes_per_token},
                    {"parallel", info.parallel},
                    {"full_context", info.full_context},
                    {"free_bytes", info.free_bytes},
                    {"fits", info.fits}});
}

std::string_view version() { return STRETTO_VERSION; }

}  // namespace stretto
