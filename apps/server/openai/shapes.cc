#include "server/openai/shapes.h"

#include <cmath>
#include <vector>

#include "base/error.h"

namespace stretto::server {
namespace {

const char* error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

bool is_utf8(const Json& text) { return text.dump(-1, ' ', false, Json::error_handler_t::ignore) == dump_json(text); }

Json format_candidate(std::string_view bytes, float logprob) {
  return {{"token", token_text(bytes)},
          {"logprob", wire_logprob(logprob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

}  // namespace

Json openai_error(const HttpError& error) {
  return {{"error",
           {{"message", error.what()},
            {"type", error_type(error.status)},
            {"param", text_or_null(error.param)},
            {"code", text_or_null(error.code)}}}};
}

float wire_logprob(float logprob) {
  constexpr float kImpossible = -9999;
  if (std::isfinite(logprob)) return logprob;
  if (logprob < 0) return kImpossible;
  fail("the model gave a log-probability that is not a number (NaN); its weights may be damaged");
}

std::string token_text(std::string_view bytes) {
  if (is_utf8(bytes)) return std::string(bytes);
  std::string text = "bytes:";
  for (const unsigned char byte : bytes) text += strformat("\\x{:02x}", byte);
  return text;
}

Json format_token(const EngineCore& engine, const OutputToken& token) {
  Json entry = format_candidate(engine.token_bytes(token.id), token.logprob);
  Json& top = entry["top_logprobs"] = Json::array();
  for (const Candidate& other : token.top) top.push_back(format_candidate(engine.token_bytes(other.id), other.logprob));
  return entry;
}

}  // namespace stretto::server
