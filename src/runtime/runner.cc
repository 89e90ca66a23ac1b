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
}

void Runner::queue_pass(std::span<const Plan* const> plans, std::span<const Part> parts) {
  pass_.segments_.clear();
  pass_.rows_.clear();
  pass_.requests_.clear();
  pass_.first_score_ = queued_scores_;
  for (const Part& part : parts) {
    const Plan& plan = *plans[part.plan];
    int* device_index = device_index_.data() + first_score_[part.plan];
    pass_.segments_.push_back(*part.segment);
    pass_.segments_.back().first_row = pass_.size();
    for (Row row : plan.rows(*part.segment)) {
      if (is_picked_token(row.token)) row.token = picked_token(device_index[picked_index(row.token)]);
      if (row.score >= 0) {
        pass_.requests_.push_back(plan.requests()[row.score]);
        device_index[row.score] = queued_scores_++;
      }
      pass_.rows_.push_back(row);
    }
  }
  const Scratch::Scope scope(pass_.scratch);
  parts.front().segment->model->forward(pass_);
}

std::span<const Score> Runner::scores(size_t index) const {
  return std::span(scores_).subspan(first_score_[index], first_score_[index + 1] - first_score_[index]);
}

}  // namespace stretto
