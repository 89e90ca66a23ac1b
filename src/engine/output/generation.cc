#include "engine/output/generation.h"

#include <utility>

#include "base/json.h"
#include "engine/output/report.h"
#include "text/text_stream.h"

namespace stretto {
namespace {

// Beyond this, a new event is merged into the last, so a reader that stops costs no more memory than the reply.
constexpr size_t kMaxEvents = 256;

void append(const Reply& piece, Reply& reply) {
  reply.text += piece.text;
  reply.reasoning += piece.reasoning;
  reply.tool_calls.insert(reply.tool_calls.end(), piece.tool_calls.begin(), piece.tool_calls.end());
  reply.tokens.insert(reply.tokens.end(), piece.tokens.begin(), piece.tokens.end());
}

OutputToken to_output(const Score& score, int alternatives) {
  OutputToken token{score.token, score.logprob};
  for (const Alternative& other : std::span(score.alternatives).first(alternatives)) {
    if (other.token != kNoToken) token.top.push_back({other.token, other.logprob});
  }
  return token;
}

}  // namespace

Generation::State::State(ReplyContext context, const PreparedRequest& prepared)
    : Job(prepared.request.settings, prepared.prompt),
      context_(std::move(context)),
      request_(prepared.request),
      parser_(context_.tokenizer, context_.syntax, sequence.tokens(), prepared.reply) {
  stable_length = prepared.stable_length;
  // The parsed document may hold megabytes of images, and is not needed any more.
  request_.input = {};
  if (request_.id) request_.id = std::make_shared<Json>(*request_.id);
  result_.prompt_token_ids.assign(sequence.tokens().begin(), sequence.tokens().end());
  result_.seed = sequence.settings().sampling.seed;
}

bool Generation::State::on_token(const Score& score, bool shown) {
  tokens_.push_back(to_output(score, sequence.settings().sampling.top_logprobs));
  if (shown) tokens_.back().part = parser_.push(score.token, delta_);
  return !parser_.stopped();
}

void Generation::State::on_prompt_score(const Score& score) {
  result_.prompt_logprobs.push_back(to_output(score, sequence.settings().prompt_logprobs.value_or(0)));
}

void Generation::State::on_frame(std::span<const DraftCell> cells, int step, int total_steps) {
  DraftFrame frame{.step = step, .total_steps = total_steps};
  TextStream stream(context_.tokenizer, request_.skip_special_tokens);
  for (const DraftCell& cell : cells) {
    const bool guessed = cell.token != kNoToken;
    if (cell.settled && sequence.is_stop(cell.token)) break;  // What follows will never be shown.
    if (frame.spans.empty() || frame.spans.back().settled != cell.settled)
      frame.spans.push_back({.settled = cell.settled});
    frame.spans.back().tokens += 1;
    if (guessed) frame.spans.back().text += stream.push(cell.token);
  }
  publish(std::move(frame));
  wake_reader();
}

void Generation::State::publish(std::optional<DraftFrame> frame) {
  ReplyDelta delta = std::exchange(delta_, {});
  Event event{
      {std::move(delta.content), std::move(delta.reasoning), std::move(delta.tool_calls), std::exchange(tokens_, {})},
      std::move(frame)};
  const std::lock_guard lock(mutex_);
  has_news_ = true;
  has_first_token_ |= result_.reply.tokens.empty() && !event.added.tokens.empty();
  append(event.added, result_.reply);
  if (events_.size() < kMaxEvents) {
    events_.push_back(std::move(event));
  } else {
    append(event.added, events_.back().added);
    events_.back().frame = std::move(event.frame);
  }
}

void Generation::State::wake_reader() noexcept {
  try {
    if (!tokens_.empty() && !sequence.finish_reason()) publish(std::nullopt);
  } catch (...) {
    // The job may be in a pass that is running, so it cannot end before the next step.
    error_ = std::current_exception();
    cancelled = true;
  }
  if (!std::exchange(has_news_, false)) return;
  changed_.notify_all();
  if (context_.on_change) context_.on_change(std::exchange(has_first_token_, false));
}

void Generation::State::on_end(const std::exception_ptr& error) {
  if (error) error_ = error;
  try {
    parser_.finish(delta_, /*was_cut=*/sequence.finish_reason() != FinishReason::kStop);
    publish(std::nullopt);
    result_.finish_reason = sequence.finish_reason().value_or(FinishReason::kCancelled);
    if (parser_.stopped()) result_.finish_reason = FinishReason::kStop;
    result_.stop_string = parser_.stop_string();
    result_.stats = collect_statistics(*this, context_.target, context_.weight_bytes + peak_cache_bytes);
  } catch (...) {
    error_ = std::current_exception();
  }
  has_news_ = false;
  std::unique_lock lock(mutex_);
  ended_ = true;
  ended_signal_.notify_all();
  changed_.notify_all();
  lock.unlock();
  if (context_.on_change) context_.on_change(/*is_first_or_last=*/true);
}

std::optional<Event> Generation::State::next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return ended_ || !events_.empty(); });
  if (events_.empty()) return std::nullopt;
  Event event = std::move(events_.front());
  events_.pop_front();
  return event;
}

bool Generation::State::ready(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout, [this] { return ended_ || !events_.empty(); });
}

bool Generation::State::ended(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return ended_signal_.wait_for(lock, timeout, [this] { return ended_; });
}

const Result& Generation::State::result() {
  std::unique_lock lock(mutex_);
  ended_signal_.wait(lock, [this] { return ended_; });
  if (error_) std::rethrow_exception(error_);
  if (result_.json.empty()) result_.json = result_json(result_, request_);
  return result_;
}

Generation::Generation(std::shared_ptr<State> state) : state_(std::move(state)) {}
Generation::Generation(Generation&& other) noexcept = default;
Generation::~Generation() { cancel(); }

Generation& Generation::operator=(Generation&& other) noexcept {
  cancel();
  state_ = std::move(other.state_);
  return *this;
}

std::optional<Event> Generation::next() { return state_->next(); }
bool Generation::ready(std::chrono::milliseconds timeout) { return state_->ready(timeout); }
bool Generation::ended(std::chrono::milliseconds timeout) { return state_->ended(timeout); }
const Result& Generation::result() { return state_->result(); }

void Generation::cancel() {
  if (state_) state_->cancelled = true;
}

}  // namespace stretto
