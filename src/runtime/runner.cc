#include "runtime/runner.h"

#include <algorithm>
#include <tuple>

#include "runtime/model.h"

namespace stretto {

void Runner::submit(std::span<const Plan* const> plans) {
  parts_.clear();
  models_.clear();
  first_score_.assign(1, 0);
  for (size_t plan = 0; plan < plans.size(); ++plan) {
    first_score_.push_back(first_score_.back() + plans[plan]->requests().size());
    for (const Segment& segment : plans[plan]->segments()) {
      const size_t model = std::ranges::find(models_, segment.model) - models_.begin();
      if (model == models_.size()) models_.push_back(segment.model);
      parts_.push_back({plan, &segment, model});
    }
  }
  std::ranges::sort(parts_, {}, [](const Part& part) {
    return std::tuple(part.segment->pass_index, part.model, part.segment->variant, part.plan, part.segment->first_row);
  });

  device_index_.resize(first_score_.back());
  queued_scores_ = 0;
  listings_.clear();
  forced_.clear();
  try {
    for (auto begin = parts_.begin(); begin != parts_.end();) {
      const auto end = std::find_if(begin, parts_.end(), [&](const Part& part) {
        return part.segment->pass_index != begin->segment->pass_index || part.model != begin->model;
      });
      queue_pass(plans, {begin, end});
      begin = end;
    }
    pass_.backend.submit();
  } catch (...) {
    pass_.backend.abandon();
    throw;
  }
}

void Runner::wait() {
  const std::span<const Score> results = pass_.backend.wait();
  scores_.clear();
  for (const int index : device_index_) scores_.push_back(results[index]);
  for (const auto& [score, tokens, count] : listings_) {
    const std::span<Alternative> alternatives(scores_[score].alternatives, count);
    std::shift_right(alternatives.begin(), alternatives.end(), tokens);
    for (int i = 0; i < tokens; ++i) {
      const Score& forced = results[device_index_[score] + 1 + i];
      alternatives[i] = {forced.token, forced.logprob};
    }
  }
}

void Runner::queue_pass(std::span<const Plan* const> plans, std::span<const Part> parts) {
  pass_.segments_.clear();
  pass_.rows_.clear();
  pass_.requests_.clear();
  pass_.request_rows_.clear();
  pass_.first_score_ = queued_scores_;
  for (const Part& part : parts) {
    const Plan& plan = *plans[part.plan];
    int* device_index = device_index_.data() + first_score_[part.plan];
    pass_.segments_.push_back(*part.segment);
    pass_.segments_.back().first_row = pass_.size();
    for (Row row : plan.rows(*part.segment)) {
      if (is_picked_token(row.token)) row.token = picked_token(device_index[picked_index(row.token)]);
      if (row.score >= 0) {
        const ScoreRequest& request = plan.requests()[row.score];
        device_index[row.score] = queue_score(request);
        queue_listing(first_score_[part.plan] + row.score, part.segment->listed_tokens, request.alternatives);
      }
      pass_.rows_.push_back(row);
    }
  }
  const Scratch::Scope scope(pass_.scratch);
  parts.front().segment->model->forward(pass_);
}

int Runner::queue_score(const ScoreRequest& request) {
  pass_.requests_.push_back(request);
  pass_.request_rows_.push_back(pass_.size());
  return queued_scores_++;
}

void Runner::queue_listing(size_t score, std::span<const Token> tokens, int alternatives) {
  if (tokens.empty() || alternatives < std::ssize(tokens)) return;
  listings_.push_back({score, static_cast<int>(tokens.size()), alternatives});
  for (const Token token : tokens) queue_score({.adjustments = {&forced_.emplace_back(forcing(token)), 1}});
}

std::span<const Score> Runner::scores(size_t index) const {
  return std::span(scores_).subspan(first_score_[index], first_score_[index + 1] - first_score_[index]);
}

}  // namespace stretto
