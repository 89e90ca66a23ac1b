#include "decode/diffusion/open_block.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "decode/diffusion/confidence.h"

namespace stretto {
namespace {

Score best_of(Score score) {
  score.token = score.best;
  score.logprob = score.best_logprob;
  return score;
}

}  // namespace

OpenBlock::OpenBlock(const MaskedSettings& settings, const TargetTraits& target, const GivenRows& given, int size)
    : settings_(settings), target_(target), moves_rows_(moves_rows(settings, target)), past_writes_(size) {
  for (int row = 0; row < size; ++row) {
    const auto [kind, token] = given[row];
    picks_.push_back(given_score(token));
    states_.push_back(kind == GivenKind::kPinned   ? State::kFixed
                      : kind == GivenKind::kSeeded ? State::kFilled
                                                   : State::kMask);
  }
}

int OpenBlock::most_steps() const {
  if (moves_rows_) return settings_.block_length + settings_.max_post_steps + 1;
  return std::min(settings_.steps, settings_.block_length) +
         (settings_.editing_threshold ? settings_.max_post_steps : 0);
}

int OpenBlock::count(State state) const { return static_cast<int>(std::ranges::count(states_, state)); }

std::vector<Token> OpenBlock::commands() const {
  if (target_.delete_token == kNoToken) return {};
  return {target_.delete_token, target_.split_token};
}

std::vector<OpenBlock::Query> OpenBlock::queries() const {
  if (!vetoes_.empty()) return vetoes_;
  std::vector<Query> queries;
  for (int row = 0; row < size(); ++row) {
    if (is_masked(row) || (states_[row] == State::kFilled && settings_.editing_threshold)) {
      queries.push_back({row, moves_rows_ ? std::vector<Token>() : commands()});
    }
  }
  return queries;
}

void OpenBlock::take(std::span<const Score> scores, int must_fill, DiffusionCounters& counters) {
  if (!vetoes_.empty()) {
    for (size_t i = 0; i < scores.size(); ++i) {
      std::ranges::find(writes_, vetoes_[i].row, &Write::row)->score = best_of(scores[i]);
    }
    vetoes_.clear();
    apply_writes(counters);
    return;
  }

  writes_.clear();
  const bool is_post_step = count(State::kMask) == 0;
  if (!scores.empty() && !(is_post_step && post_steps_ >= settings_.max_post_steps)) {
    post_steps_ += is_post_step;
    counters.post_steps += is_post_step;
    last_step_ = is_post_step && post_steps_ == settings_.max_post_steps;
    last_step_ |= moves_rows_ && step_ + 1 == most_steps();
    choose_edits(scores);
    choose_fills(must_fill);
  }
  if (moves_rows_) veto_writes();
  if (vetoes_.empty()) apply_writes(counters);
}

// An edit is never sampled. This also notes each mask's guess, for `choose_fills`.
void OpenBlock::choose_edits(std::span<const Score> scores) {
  auto score = scores.begin();
  for (const Query& query : queries()) {
    const int row = query.row;
    if (is_masked(row)) {
      picks_[row] = *score;
    } else if (score->best != picks_[row].token && confidence_of(score->best_logprob) > *settings_.editing_threshold) {
      writes_.push_back({row, best_of(*score)});
    }
    ++score;
  }
}

void OpenBlock::choose_fills(int must_fill) {
  // With moving rows, one more than the new masks, so that every step fills one of the block's first masks.
  const int steps = std::min(settings_.steps, settings_.block_length);
  int quota = settings_.block_length / steps + (step_ < settings_.block_length % steps ? 1 : 0);
  if (moves_rows_) quota = last_step_ ? size() : count(State::kNewMask) + 1;

  std::vector<std::pair<float, int>> ranked;
  for (int row = 0; row < size(); ++row) {
    if (is_masked(row)) ranked.emplace_back(-confidence_of(picks_[row].logprob), row);
  }
  std::ranges::sort(ranked);
  for (const auto& [negated, row] : ranked) {
    const bool is_sure = settings_.threshold && -negated > *settings_.threshold;
    if (quota-- > 0 || is_sure || row == must_fill) writes_.push_back({row, picks_[row]});
  }
}

// No command is obeyed in the last step, since no pass would follow it. And where the block has been here before, its
// least sure write must be one that its row has not made yet.
void OpenBlock::veto_writes() {
  const auto veto = [this](const Write& write, const std::vector<Token>& tokens) {
    if (std::ranges::count(tokens, write.score.token) > 0) vetoes_.push_back({write.row, tokens});
  };
  std::ranges::sort(writes_, {}, &Write::row);
  if (last_step_) {
    for (const Write& write : writes_) veto(write, commands());
    return;
  }
  std::vector<Token> inputs(size());
  for (int row = 0; row < size(); ++row) inputs[row] = input(row);
  if (past_inputs_.insert(std::move(inputs)).second || writes_.empty()) return;
  const Write& least_sure =
      *std::ranges::min_element(writes_, {}, [](const Write& write) { return confidence_of(write.score.logprob); });
  veto(least_sure, past_writes_[least_sure.row]);
}

void OpenBlock::apply_writes(DiffusionCounters& counters) {
  const int rows = size();
  const auto insert_mask = [this](int row) {
    picks_.insert(picks_.begin() + row, Score());
    states_.insert(states_.begin() + row, State::kNewMask);
  };
  // From the right, so that a command does not move the rows that are still to be written.
  std::ranges::sort(writes_, std::greater(), &Write::row);
  for (const auto& [row, score] : writes_) {
    ++(is_masked(row) ? counters.unmasked : counters.edits);
    if (moves_rows_) past_writes_[row].push_back(score.token);
    if (moves_rows_ && score.token == target_.delete_token) {
      picks_.erase(picks_.begin() + row);
      states_.erase(states_.begin() + row);
    } else if (moves_rows_ && score.token == target_.split_token) {
      insert_mask(row);
    } else {
      picks_[row] = score;
      states_[row] = State::kFilled;
    }
  }
  picks_.resize(rows);
  states_.resize(rows, State::kNewMask);

  ++step_;
  const bool edits_on = settings_.editing_threshold && settings_.max_post_steps > 0;
  finished_ = writes_.empty() || last_step_ || (!edits_on && count(State::kMask) == 0);
}

void OpenBlock::fix(int count, bool restart) {
  std::fill_n(states_.begin(), count, State::kFixed);
  if (!restart) return;
  std::fill(states_.begin() + count, states_.end(), State::kMask);
  post_steps_ = 0;
}

}  // namespace stretto
