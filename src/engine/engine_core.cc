#include "engine/engine_core.h"

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "engine/open_model.h"
#include "engine/output/generation.h"
#include "engine/preparation_pool.h"
#include "engine/request/preparation.h"
#include "engine/request/request_reader.h"
#include "engine/scheduling/memory_plan.h"
#include "engine/worker.h"

namespace stretto {
namespace {

// At least two unless `threads` allows only one, so that one slow schema does not hold up every image; and few, since a
// photo takes hundreds of megabytes while it is decoded.
int preparation_places(const EngineOptions& options) {
  const int usual = std::max(static_cast<int>(std::thread::hardware_concurrency()), 2);
  return std::min(options.threads > 0 ? options.threads : usual, 8);
}

bool can_be_cut_anywhere(const LoadedModel& model) {
  return model.target->cache_layout().keeps_everything() &&
         (!model.drafter || model.drafter->cache_layout().keeps_everything());
}

ModelInfo describe_running_model(const ModelFiles& files, const LoadedModel& model, const EngineOptions& options) {
  ModelInfo info = describe_model(files, model);
  info.parallel = options.parallel > 0 ? options.parallel : default_parallel(model);
  info.full_context = options.max_context > 0 ? options.max_context : model.target->traits().max_context;
  return info;
}

CheckpointDefaults checkpoint_defaults(const ModelFiles& files, const Target& target, const TextFiles& text) {
  return read_checkpoint_defaults(
      target.traits(),
      {files.config, files.optional_config("generation_config.json"), files.optional_config("processor_config.json")},
      text);
}

}  // namespace

struct EngineCore::Parts {
  // The tokenizer comes first, so that one that is not supported is refused before any weight is loaded.
  Parts(const ModelFiles& files, const EngineOptions& options)
      : text(load_text_files(files, options)),
        model(open_model(files, options)),
        info(describe_running_model(files, model, options)),
        reader(*model.target, model.drafter.get(), checkpoint_defaults(files, *model.target, text),
               options.request_defaults, options.lenient),
        preparer(text, *model.target, info.max_context, options.prefix_cache && !can_be_cut_anywhere(model)),
        pool(preparation_places(options)),
        worker(model, {info.parallel, options.prefix_cache}, options.max_queue) {}

  TextFiles text;
  LoadedModel model;
  ModelInfo info;
  RequestReader reader;
  Preparer preparer;
  PreparationPool pool;
  Worker worker;
};

EngineCore::EngineCore(const EngineOptions& options)
    : parts_(std::make_unique<Parts>(fetch_model(options, /*with_weights=*/true), options)) {}
EngineCore::~EngineCore() = default;

Request EngineCore::read(Json fields) const { return parts_->reader.read(std::move(fields)); }

std::vector<Generation> EngineCore::submit(std::span<const Request> requests, const Submission& submission) {
  Worker::Places places(parts_->worker, static_cast<int>(requests.size()) * submission.choices);
  const ReplyContext context{parts_->text.tokenizer, parts_->text.syntax, parts_->model.target->traits(),
                             parts_->info.weight_bytes, submission.on_change};
  std::vector<std::shared_ptr<Job>> jobs;
  std::vector<Generation> generations;
  PreparationPool::Turn turn(parts_->pool, submission.abandoned);
  for (const Request& request : requests) {
    PreparedRequest prepared = parts_->preparer.prepare(request, [&turn] { turn.before_slow_step(); });
    for (int choice = 0; choice < submission.choices; ++choice, ++prepared.request.settings.sampling.seed) {
      const auto state = std::make_shared<Generation::State>(context, prepared);
      jobs.push_back(state);
      generations.emplace_back(state);
    }
  }
  places.submit(std::move(jobs));
  return generations;
}

std::span<const int32_t> EngineCore::prompt_tokens(const Generation& generation) {
  return generation.state_->prompt_token_ids();
}

std::vector<int32_t> EngineCore::tokenize(const Request& request) const {
  PreparationPool::Turn turn(parts_->pool, nullptr);
  return parts_->preparer.tokenize(request, [&turn] { turn.before_slow_step(); });
}

std::string EngineCore::detokenize(std::span<const int32_t> tokens) const {
  const int size = std::max(parts_->info.vocab_size, parts_->text.tokenizer.size());
  for (const Token token : tokens) {
    if (token < 0 || token >= size) reject("token {} is outside the vocabulary of {}", token, size);
  }
  return parts_->text.tokenizer.decode(tokens, /*skip_special_tokens=*/false);
}

std::string_view EngineCore::token_bytes(int32_t token) const { return parts_->text.tokenizer.bytes(token); }
const ModelInfo& EngineCore::info() const { return parts_->info; }
EngineLoad EngineCore::load() const { return parts_->worker.load(); }

}  // namespace stretto
