// Turns a request's tokens into its reply, and hands that over from the scheduler's thread to the reader's.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "engine/job.h"
#include "engine/request/preparation.h"
#include "stretto/engine.h"
#include "text/reply_parser.h"

namespace stretto {

// What a reply needs of its engine, which it touches only until the job ends.
struct ReplyContext {
  const Tokenizer& tokenizer;
  const ReplySyntax& syntax;
  const TargetTraits& target;
  uint64_t weight_bytes;
  std::function<void(bool is_first_or_last)> on_change;  // As in Submission.
};

class Generation::State final : public Job {
 public:
  State(ReplyContext context, const PreparedRequest& prepared);

  // For the scheduler's thread.
  bool on_token(const Score& score, bool shown) override;
  void on_prompt_score(const Score& score) override;
  void on_frame(std::span<const DraftCell> cells, int step, int total_steps) override;
  void wake_reader() noexcept override;
  void on_end(const std::exception_ptr& error) override;

  // For the reader's.
  std::span<const Token> prompt_token_ids() const { return result_.prompt_token_ids; }
  std::optional<Event> next();
  bool ready(std::chrono::milliseconds timeout);
  bool ended(std::chrono::milliseconds timeout);
  const Result& result();

 private:
  void publish(std::optional<DraftFrame> frame);

  ReplyContext context_;
  Request request_;
  ReplyParser parser_;
  ReplyDelta delta_;  // Not yet published, as are the tokens.
  std::vector<OutputToken> tokens_;
  bool has_news_ = false;         // Whether events were published since the reader was last woken.
  bool has_first_token_ = false;  // Whether one of them has the reply's first token.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable ended_signal_;  // Apart, so that waiting for the result does not wake for every token.
  std::deque<Event> events_;
  Result result_;
  std::exception_ptr error_;
  bool ended_ = false;
};

}  // namespace stretto
