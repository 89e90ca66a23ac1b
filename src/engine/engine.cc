#include "stretto/engine.h"

#include <algorithm>
#include <future>

#include "base/error.h"
#include "base/json.h"
#include "engine/open_model.h"
#include "engine/output/generation.h"
#include "engine/request/output_constraint.h"
#include "engine/request/prompt_builder.h"
#include "engine/request/request_defaults.h"
#include "engine/worker.h"
#include "grammar/grammar.h"

namespace stretto {
namespace {

constexpr size_t kMaxRequestBytes = size_t{256} << 20;

struct TextFiles {
  Tokenizer tokenizer;
  std::optional<ChatTemplate> chat_template;
  ReplySyntax syntax;
  Token eos = kNoToken;
};

TextFiles load_text_files(const ModelFiles& files) {
  TextFiles text{Tokenizer::load(files.folder / "tokenizer.json"), ChatTemplate::load(files.folder)};
  text.syntax = ReplySyntax::detect(text.tokenizer, text.chat_template ? text.chat_template->source() : "");
  const Json eos = files.optional_config("tokenizer_config.json").json().value("eos_token", Json());
  const Json name = eos.is_object() ? eos.value("content", Json()) : eos;
  if (name.is_string()) text.eos = text.tokenizer.find(name.get<std::string>()).value_or(kNoToken);
  return text;
}

// A reply may open a thought where one would be parsed, if thinking is on and the prompt has not closed one already.
Thought thought_after(std::span<const Token> prompt, const TextFiles& text, const Request& request, bool is_chat) {
  if (!text.syntax.has_reasoning()) return Thought::kNone;
  if (ReplyParser(text.tokenizer, text.syntax, prompt, {}).in_reasoning()) return Thought::kOpen;
  const auto is_visible = [&](Token token) {
    return text.tokenizer.bytes(token).find_first_not_of(" \n") != std::string::npos;
  };
  const auto last = std::find_if(prompt.rbegin(), prompt.rend(), is_visible);
  const bool has_thought = last != prompt.rend() && *last == text.tokenizer.find(text.syntax.thought_close);
  const bool template_thinks =
      is_chat && text.chat_template->source().find(text.syntax.thought_open) != std::string::npos;
  return is_chat && !has_thought && request.enable_thinking.value_or(template_thinks) ? Thought::kMayOpen
                                                                                      : Thought::kNone;
}

}  // namespace

struct Engine::Parts {
  // The tokenizer loads while the weights do.
  Parts(const ModelFiles& files, const EngineOptions& options)
      : Parts(files, options, std::async(std::launch::async, load_text_files, std::cref(files))) {}

  Parts(const ModelFiles& files, const EngineOptions& options, std::future<TextFiles> loading)
      : model(open_model(files, options)),
        text(loading.get()),
        info(describe_model(files, model)),
        rules(read_request_rules(*model.target, model.drafter.get(), files.config,
                                 files.optional_config("generation_config.json"), text.eos)),
        defaults(options.request_defaults, rules),
        prompts(text.tokenizer, text.chat_template, info.takes_images ? &model.target->vision()->traits() : nullptr,
                info.vocab_size, info.max_context),
        grammars(text.tokenizer, text.syntax, text.chat_template ? text.chat_template->source() : "", info.vocab_size),
        finds_stable_length(options.prefix_cache &&
                            !(model.target->cache_layout().keeps_everything() &&
                              (!model.drafter || model.drafter->cache_layout().keeps_everything()))),
        worker(model, {options.parallel, options.prefix_cache}, options.max_queue) {
    const Config processor = files.optional_config("processor_config.json").child("image_processor");
    rules.defaults.max_image_cells = processor.size("max_soft_tokens", 0);
  }

  Json parse_request(std::string_view request) const {
    if (request.size() > kMaxRequestBytes) reject("the request is larger than {}", format_bytes(kMaxRequestBytes));
    Json fields = parse_json(request, "the request", ErrorKind::kInvalidArgument);
    defaults.fill(fields);
    return fields;
  }

  LoadedModel model;
  TextFiles text;
  ModelInfo info;
  RequestRules rules;
  RequestDefaults defaults;
  PromptBuilder prompts;
  GrammarCompiler grammars;
  bool finds_stable_length;  // It costs a second rendering, and a cache that keeps everything can be cut anywhere.
  Worker worker;
};

Engine::Engine(const EngineOptions& options)
    : parts_(std::make_unique<Parts>(fetch_model(options, /*with_weights=*/true), options)) {}
Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;
Engine::~Engine() = default;

Generation Engine::submit(std::string_view request_text) {
  const Json fields = parts_->parse_request(request_text);
  Request request = read_request(fields, parts_->rules);
  Prompt prompt = parts_->prompts.build(fields, request);

  const ModelInfo& info = parts_->info;
  if (prompt.tokens.empty()) reject("the prompt is empty");
  if (std::ssize(prompt.tokens) >= info.max_context) {
    reject("the prompt has {} tokens, which leaves no room for a reply in a context of {}", prompt.tokens.size(),
           info.max_context);
  }
  if (const Token largest = std::ranges::max(prompt.tokens); largest >= info.vocab_size) {
    reject("the tokenizer gave token {}, outside the model's vocabulary of {}", largest, info.vocab_size);
  }
  const int size = static_cast<int>(prompt.tokens.size());
  request.settings.max_tokens = std::min(request.settings.max_tokens, info.max_context - size);

  ReplyOptions reply{.skip_special_tokens = request.skip_special_tokens,
                     .stop = request.stop,
                     .parse_reasoning = fields.contains("messages") && !fields["messages"].is_null()};
  if (const auto tools = fields.find("tools"); tools != fields.end() && !tools->empty() && request.parse_tool_calls) {
    if (!parts_->text.syntax.has_tool_calls()) reject("tools: this model has no syntax for calling them");
    reply.tools = &*tools;
  }
  if (const std::optional<OutputConstraint> shape = read_output_constraint(fields)) {
    if (request.settings.stop_tokens.empty() || !request.settings.masked.eos_early_stop) {
      reject("structured output must end at a stop token, so it needs eos_early_stop and refuses ignore_eos");
    }
    prompt.grammar =
        parts_->grammars.compile(*shape, thought_after(prompt.tokens, parts_->text, request, reply.parse_reasoning));
  }
  const int stable_length = parts_->finds_stable_length ? parts_->prompts.stable_length(fields, request, prompt) : size;
  const ReplyContext context{parts_->text.tokenizer, parts_->text.syntax, parts_->rules.target, info.weight_bytes};
  auto state = std::make_shared<Generation::State>(context, std::move(request), std::move(prompt), reply,
                                                   fields.contains("id") ? dump_json(fields["id"]) : "");
  state->stable_length = stable_length;
  parts_->worker.submit(state);
  return Generation(std::move(state));
}

std::vector<int32_t> Engine::tokenize(std::string_view request) const {
  const Json fields = parts_->parse_request(request);
  return parts_->prompts.build(fields, read_request(fields, parts_->rules)).tokens;
}

std::string Engine::detokenize(std::span<const int32_t> tokens) const {
  const int size = std::max(parts_->info.vocab_size, parts_->text.tokenizer.size());
  for (const Token token : tokens) {
    if (token < 0 || token >= size) reject("token {} is outside the vocabulary of {}", token, size);
  }
  return parts_->text.tokenizer.decode(tokens, /*skip_special_tokens=*/false);
}

std::string_view Engine::token_bytes(int32_t token) const { return parts_->text.tokenizer.bytes(token); }
const ModelInfo& Engine::info() const { return parts_->info; }
EngineLoad Engine::load() const { return parts_->worker.load(); }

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
                    {"cache_bytes_per_token", info.cache_bytes_per_token}});
}

std::string_view version() { return STRETTO_VERSION; }

}  // namespace stretto
