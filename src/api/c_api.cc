// The C API, on top of the C++ one. No exception leaves it.

#include <algorithm>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "engine/load_options.h"
#include "stretto/engine.h"
#include "stretto/stretto.h"

// NOLINTBEGIN(readability-identifier-naming): named by the C header.
struct stretto_engine {
  stretto::Engine engine;
  std::string info;
};

struct stretto_generation {
  stretto::Generation generation;
  std::string text;  // Of the last event, as is the JSON.
  std::string json;
  stretto_event event{};
};
// NOLINTEND(readability-identifier-naming)

namespace stretto {
namespace {

std::string& last_error() {
  thread_local std::string message;
  return message;
}

template <class Function>
stretto_status guarded(std::initializer_list<const void*> required, Function function) noexcept {
  try {
    for (const void* pointer : required) {
      if (pointer == nullptr) reject("a required argument is null");
    }
    return function();
  } catch (const Error& error) {
    last_error() = error.what();
    if (error.kind() == ErrorKind::kInvalidArgument) return STRETTO_INVALID_ARGUMENT;
    return error.kind() == ErrorKind::kBusy ? STRETTO_BUSY : STRETTO_FAILURE;
  } catch (const std::exception& error) {
    last_error() = error.what();
    return STRETTO_FAILURE;
  }
}

// Writes as much as fits, and says how much there is.
template <class Container>
stretto_status copy_out(const Container& items, typename Container::value_type* buffer, size_t capacity,
                        size_t& count) {
  if (buffer == nullptr && capacity > 0) reject("the buffer is null, but its capacity is {}", capacity);
  std::copy_n(items.begin(), std::min(items.size(), capacity), buffer);
  count = items.size();
  return STRETTO_OK;
}

std::string event_json(const Event& event) {
  Json calls = Json::array();
  for (const ToolCall& call : event.added.tool_calls) {
    calls.push_back({{"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
  }
  Json token_ids = Json::array();
  Json logprobs = Json::array();
  Json tops = Json::array();
  for (const OutputToken& token : event.added.tokens) {
    token_ids.push_back(token.id);
    logprobs.push_back(token.logprob);
    Json& top = tops.emplace_back(Json::array());
    for (const Candidate& candidate : token.top) top.push_back({{"id", candidate.id}, {"logprob", candidate.logprob}});
  }
  Json frame;
  if (event.frame) {
    frame = {{"spans", Json::array()}, {"step", event.frame->step}, {"total_steps", event.frame->total_steps}};
    for (const DraftSpan& span : event.frame->spans) {
      frame["spans"].push_back({{"text", span.text}, {"tokens", span.tokens}, {"settled", span.settled}});
    }
  }
  return dump_json({{"text", event.added.text},
                    {"reasoning_content", event.added.reasoning},
                    {"tool_calls", calls},
                    {"token_ids", token_ids},
                    {"logprobs", logprobs},
                    {"top_logprobs", tops},
                    {"frame", frame}});
}

}  // namespace
}  // namespace stretto

int stretto_api_version() { return STRETTO_API_VERSION; }

const char* stretto_version() { return stretto::version().data(); }

const char* stretto_last_error() { return stretto::last_error().c_str(); }

stretto_status stretto_engine_open(const char* options, stretto_progress progress, void* user,
                                   stretto_engine** engine) {
  return stretto::guarded({options, engine}, [&] {
    stretto::EngineOptions parsed = stretto::read_load_options(options);
    if (progress != nullptr) {
      parsed.on_progress = [=](std::string_view file, uint64_t done, uint64_t total) {
        if (progress(user, std::string(file).c_str(), done, total) != 0) stretto::fail("the download was stopped");
      };
    }
    stretto::Engine opened(parsed);
    std::string info = stretto::to_json(opened.info());
    *engine = new stretto_engine{std::move(opened), std::move(info)};
    return STRETTO_OK;
  });
}

void stretto_engine_close(stretto_engine* engine) { delete engine; }

const char* stretto_engine_info(const stretto_engine* engine) {
  return engine != nullptr ? engine->info.c_str() : nullptr;
}

stretto_status stretto_tokenize(const stretto_engine* engine, const char* request, int32_t* tokens, size_t capacity,
                                size_t* count) {
  return stretto::guarded({engine, request, count}, [&] {
    return stretto::copy_out(engine->engine.tokenize(request), tokens, capacity, *count);
  });
}

stretto_status stretto_detokenize(const stretto_engine* engine, const int32_t* tokens, size_t count, char* text,
                                  size_t capacity, size_t* size) {
  return stretto::guarded({engine, size}, [&] {
    if (tokens == nullptr && count > 0) stretto::reject("the tokens are null, but their count is {}", count);
    return stretto::copy_out(engine->engine.detokenize({tokens, count}), text, capacity, *size);
  });
}

stretto_status stretto_submit(stretto_engine* engine, const char* request, stretto_generation** generation) {
  return stretto::guarded({engine, request, generation}, [&] {
    *generation = new stretto_generation{engine->engine.submit(request)};
    return STRETTO_OK;
  });
}

stretto_status stretto_next(stretto_generation* generation, int timeout_ms, const stretto_event** event) {
  return stretto::guarded({generation, event}, [&] {
    if (timeout_ms >= 0 && !generation->generation.ready(std::chrono::milliseconds(timeout_ms))) return STRETTO_TIMEOUT;
    const std::optional<stretto::Event> next = generation->generation.next();
    if (!next) {
      generation->generation.result();  // Throws if the events ended in a failure.
      return STRETTO_DONE;
    }
    generation->text = next->added.text;
    generation->json = stretto::event_json(*next);
    generation->event = {generation->text.c_str(), generation->text.size(), generation->json.c_str()};
    *event = &generation->event;
    return STRETTO_OK;
  });
}

stretto_status stretto_result(stretto_generation* generation, const char** result) {
  return stretto::guarded({generation, result}, [&] {
    *result = generation->generation.result().json.c_str();
    return STRETTO_OK;
  });
}

void stretto_cancel(stretto_generation* generation) {
  if (generation != nullptr) generation->generation.cancel();
}

void stretto_generation_free(stretto_generation* generation) { delete generation; }
