#include "base/error.h"
#include "base/json.h"
#include "bench/sections.h"
#include "engine/open_model.h"
#include "engine/text_files.h"

namespace stretto::bench {
namespace {

// Editing repeats most of its input, which is where lookup drafting pays.
constexpr const char* kPrompt =
    "Repeat this text, changing only Monday to Friday:\n\n"
    "The library opens at nine on Monday. Readers may borrow up to six books at a time, and keep them for three weeks. "
    "Books that come back late cost ten cents a day. The reading room on the second floor is for quiet study, and the "
    "garden is open whenever the weather allows.";

constexpr int kWarmUpTokens = 32;

Json method_options(const std::string& method) {
  if (method == "diffusion") return {{"generation_mode", "diffusion"}};
  if (method == "turbo") return {{"diffusion_turbo", true}, {"turbo_compact", true}};
  return {{"generation_mode", "ar"}, {"draft_kind", method == "plain" ? "none" : method}};
}

}  // namespace

std::vector<MethodRate> time_methods(const BenchOptions& options) {
  const std::string prompt = options.prompt.empty() ? kPrompt : options.prompt;
  Json input = {{"temperature", 0}, {"seed", 0}};
  if (load_text_files(fetch_model(options.engine, /*with_weights=*/true), options.engine).chat_template) {
    input["messages"] = Json::array({{{"role", "user"}, {"content", prompt}}});
  } else {
    input["prompt"] = prompt;
  }

  Engine engine(options.engine);
  std::vector<MethodRate> rates;
  for (const std::string& method : engine.info().methods) {
    if (options.on_status) options.on_status(strformat("A reply by the method {}", method));
    Json request = input;
    request.update(method_options(method));
    const auto reply = [&](int tokens) {
      request["max_tokens"] = tokens;
      return Result(engine.submit(dump_json(request)).result()).stats;
    };
    reply(std::min(kWarmUpTokens, options.tokens));
    const auto stats = reply(options.tokens);
    rates.push_back({method, std::get<int64_t>(stats.at("generation_tokens")),
                     std::get<double>(stats.at("tokens_per_pass")), std::get<double>(stats.at("generation_tps"))});
  }
  return rates;
}

}  // namespace stretto::bench
