#include "server/completion.h"

#include <algorithm>
#include <ctime>

#include "statistic.h"

namespace stretto::server {
namespace {

using std::chrono::milliseconds;

// How soon a client's leaving is noticed while its request yields nothing.
constexpr milliseconds kLoneWait{250};

// A thread can wait on one choice only, so this is how late an event of another may be seen.
constexpr milliseconds kSharedWait{5};

// A comment keeps proxies from closing the stream of a request that is still queued.
constexpr std::chrono::seconds kMaxSilence{15};

// What nginx logs for a client that has left.
constexpr int kClientClosedRequest = 499;

std::string as_event(const Json& data) { return "data: " + dump_json(data) + "\n\n"; }

}  // namespace

Completion::Completion(Engine& engine, Metrics& metrics, const Call& call, std::string model_name,
                       std::function<bool()> client_left)
    : metrics_(metrics),
      endpoint_(call.endpoint()),
      shape_(call.shape()),
      choices_per_prompt_(call.choices_per_prompt()),
      model_name_(std::move(model_name)),
      client_left_(std::move(client_left)),
      id_(make_id(endpoint_ == Endpoint::kChat ? "chatcmpl-" : "cmpl-")),
      created_(std::time(nullptr)) {
  choices_.reserve(call.choices());
  try {
    for (int index = 0; index < call.choices(); ++index) {
      const std::string request = call.engine_request(index);
      choices_.push_back({engine.submit(request), ChoiceFormat(engine, call, index)});
      if (shape_.running_usage && index % choices_per_prompt_ == 0) {
        counted_prompt_tokens_ += static_cast<int64_t>(engine.tokenize(request).size());
      }
    }
  } catch (const Error&) {
    throw call.explain(current_error());
  }
  unfinished_ = call.choices();
}

Completion::~Completion() { metrics_.count_abandoned(unfinished_); }

// Waits a moment at most, and reads one event of each choice that has one.
void Completion::read_events(const Reader& reader) {
  const auto runs = [](const Choice& choice) { return choice.result == nullptr; };
  const auto is_ready = [&runs](Choice& choice) { return runs(choice) && choice.generation.ready(milliseconds(0)); };
  if (std::ranges::none_of(choices_, is_ready)) {
    Choice& choice = *std::ranges::find_if(choices_, runs);
    const milliseconds wait = unfinished_ == 1 ? kLoneWait : kSharedWait;
    // Waking takes a core from the engine's threads, and a whole reply needs the time of its first token only.
    if (shape_.stream || choice.tokens == 0) {
      choice.generation.ready(wait);
    } else {
      choice.generation.ended(wait);
    }
  }
  for (Choice& choice : choices_) {
    if (!is_ready(choice)) continue;
    const std::optional<Event> event = choice.generation.next();
    if (!event) {
      choice.result = &choice.generation.result();
      --unfinished_;
      metrics_.count_result(*choice.result, Clock::now() - arrival_);
    } else if (!event->added.tokens.empty()) {
      if (choice.tokens == 0) metrics_.count_first_token(Clock::now() - arrival_);
      choice.tokens += static_cast<int64_t>(event->added.tokens.size());
    }
    reader(choice, event ? &*event : nullptr);
  }
}

// A prompt counts once, however many choices it has.
Usage Completion::usage() const {
  Usage usage;
  for (size_t index = 0; index < choices_.size(); ++index) {
    const Choice& choice = choices_[index];
    usage.completion_tokens += choice.tokens;
    if (choice.result == nullptr || index % choices_per_prompt_ != 0) continue;
    usage.prompt_tokens += static_cast<int64_t>(choice.result->prompt_token_ids.size());
    usage.cached_tokens += static_cast<int64_t>(statistic(*choice.result, "cached_tokens"));
  }
  usage.prompt_tokens = std::max(usage.prompt_tokens, counted_prompt_tokens_);
  return usage;
}

Json Completion::envelope(Json choices) const {
  const char* chat_object = shape_.stream ? "chat.completion.chunk" : "chat.completion";
  Json out = Json::object();
  out.get_ref<Json::object_t&>().reserve(7);  // Growing would copy the choices.
  out["id"] = id_;
  out["object"] = endpoint_ == Endpoint::kChat ? chat_object : "text_completion";
  out["created"] = created_;
  out["model"] = model_name_;
  out["choices"] = std::move(choices);
  return out;
}

Json Completion::whole() {
  while (unfinished_ > 0) {
    if (client_left_()) throw HttpError(kClientClosedRequest, "the client closed the connection");
    read_events([](Choice& /*choice*/, const Event* /*event*/) {});
  }
  Json choices = Json::array();
  for (Choice& choice : choices_) {
    choices.push_back(choice.format.whole(*choice.result));
    if (choices_.size() > 1) choices.back()["stats"] = format_stats(*choice.result);
  }
  Json reply = envelope(std::move(choices));
  reply["usage"] = format_usage(usage());
  reply["stats"] = format_stats(*choices_.front().result);
  return reply;
}

Json Completion::chunk(Choice& choice, const Event* event) const {
  Json piece = event != nullptr ? choice.format.piece(*event) : choice.format.last_piece(*choice.result);
  if (piece.is_null()) return nullptr;
  Json out = envelope(Json::array({std::move(piece)}));
  if (shape_.running_usage || shape_.final_usage) out["usage"] = shape_.running_usage ? format_usage(usage()) : Json();
  if (event == nullptr) out["stats"] = format_stats(*choice.result);
  return out;
}

void Completion::stream(const Send& send) {
  Clock::time_point last_sent = Clock::now();
  std::string events;
  const Reader add_chunk = [&](Choice& choice, const Event* event) {
    if (const Json data = chunk(choice, event); !data.is_null()) events += as_event(data);
  };
  for (read_events(add_chunk); unfinished_ > 0; read_events(add_chunk)) {
    if (events.empty()) {
      if (client_left_()) return;
      if (Clock::now() - last_sent < kMaxSilence) continue;
      events = ": waiting\n\n";
    }
    if (!send(events)) return;
    events.clear();
    last_sent = Clock::now();
  }
  if (shape_.final_usage) {
    Json last = envelope(Json::array());
    last["usage"] = format_usage(usage());
    events += as_event(last);
  }
  send(events + "data: [DONE]\n\n");
}

}  // namespace stretto::server
