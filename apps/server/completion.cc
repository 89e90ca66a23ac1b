#include "server/completion.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/format.h"
#include "statistic.h"

namespace stretto::server {
namespace {

// A comment keeps proxies from closing the stream of a request that is still queued.
constexpr std::chrono::seconds kMaxSilence{15};

}  // namespace

void throw_client_left() { throw HttpError(kClientClosedRequest, "the client closed the connection"); }

Completion::Completion(EngineCore& engine, Metrics& metrics, Call call, Client client, std::function<bool()> abandoned)
    : metrics_(metrics),
      format_(std::move(call.format)),
      choices_per_prompt_(call.choices_per_prompt),
      client_(client) {
  // They may hold megabytes of images, which are not needed once they are submitted.
  const std::vector<Request> requests = std::move(call.requests);
  const auto on_change = [news = news_](bool is_first_or_last) {
    if (is_first_or_last || news->wants_events) news->signal.raise();
  };
  generations_ = engine.submit(requests, {choices_per_prompt_, std::move(abandoned), on_change});
  unfinished_ = static_cast<int>(generations_.size());
  has_tokens_.resize(unfinished_);
  outcome_.results.resize(unfinished_);
  for (int choice = 0; choice < unfinished_; ++choice) {
    outcome_.prompts.push_back(EngineCore::prompt_tokens(generations_[choice]));
    if (choice % choices_per_prompt_ == 0) outcome_.usage.prompt_tokens += std::ssize(outcome_.prompts.back());
  }
}

Completion::~Completion() { metrics_.count_abandoned(unfinished_); }

Json Completion::whole() {
  // Waking takes a core from the engine's threads, and a whole reply needs only the time of each first token.
  news_->wants_events = false;
  while (unfinished_ > 0) {
    wait(std::nullopt);
    read_events(nullptr);
  }
  return format_->whole(outcome_);
}

void Completion::stream(const Send& send) {
  EventStream& out = unsent_;
  format_->begin(outcome_, out);
  Clock::time_point last_sent = Clock::now();
  while (unfinished_ > 0) {
    if (out.bytes.empty() && Clock::now() >= last_sent + kMaxSilence) out.bytes = ": waiting\n\n";
    if (!out.bytes.empty()) {
      if (!send(std::exchange(out.bytes, {}))) throw_client_left();
      last_sent = Clock::now();
    }
    wait(last_sent + kMaxSilence);
    read_events(&out);
  }
  format_->end(outcome_, out);
  send(out.bytes);
}

void Completion::send_failure(const HttpError& error, const Send& send) {
  format_->fail(error, unsent_);
  send(unsent_.bytes);
}

void Completion::wait(Deadline deadline) {
  if (!client_.wait(news_->signal, deadline)) throw_client_left();
}

// Reads what has come, without waiting, and writes it to `out` unless that is null.
void Completion::read_events(EventStream* out) {
  constexpr size_t kMaxUnsentBytes = 64 << 10;
  for (int choice = 0; choice < std::ssize(generations_); ++choice) {
    Generation& generation = generations_[choice];
    while (outcome_.results[choice] == nullptr && generation.ready(std::chrono::milliseconds(0))) {
      if (const std::optional<Event> event = generation.next()) {
        count_tokens(choice, event->added.tokens);
        if (out != nullptr) format_->add(outcome_, choice, *event, *out);
      } else {
        end_choice(choice);
        if (out != nullptr) format_->end_choice(outcome_, choice, *out);
      }
      // An engine that outruns this loop must not keep it from sending. Each choice still gets its turn.
      if (out != nullptr && out->bytes.size() > kMaxUnsentBytes) {
        news_->signal.raise();
        break;
      }
    }
  }
}

void Completion::count_tokens(int choice, std::span<const OutputToken> tokens) {
  if (tokens.empty()) return;
  if (!has_tokens_[choice]) {
    has_tokens_[choice] = true;
    first_token_ = first_token_.value_or(Clock::now());
    metrics_.count_first_token(Clock::now() - arrival_);
  }
  outcome_.usage.completion_tokens += std::ssize(tokens);
  outcome_.usage.reasoning_tokens += std::ranges::count(tokens, ReplyPart::kThought, &OutputToken::part);
}

void Completion::end_choice(int choice) {
  const Result& result = generations_[choice].result();
  outcome_.results[choice] = &result;
  --unfinished_;
  if (choice % choices_per_prompt_ == 0) {
    outcome_.usage.cached_tokens += static_cast<int64_t>(statistic(result, "cached_tokens"));
  }
  metrics_.count_result(result, Clock::now() - arrival_);
}

std::string Completion::summary() const {
  const Usage& usage = outcome_.usage;
  std::string text = strformat("choices={} prompt_tokens={} cached_tokens={} completion_tokens={}", generations_.size(),
                               usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
  if (const Result* first = outcome_.results.front()) {
    text += strformat(" method={} finish={} queue_ms={:.0f}", std::get<std::string>(first->stats.at("method")),
                      to_string(first->finish_reason), 1e3 * statistic(*first, "queue_time"));
  }
  if (first_token_)
    text += strformat(" first_token_ms={:.0f}", 1e3 * Metrics::Seconds(*first_token_ - arrival_).count());
  return text;
}

}  // namespace stretto::server
