#include "cuda/branches.h"

#include <algorithm>
#include <functional>
#include <limits>

namespace quench::cuda {
namespace {

/// An edge between lanes forgoes the early launch, and is slower than one within a lane anyway.
constexpr double crossing_microseconds = 2;

}  // namespace

Branches::Branches(const std::vector<BranchStep>& steps, int most_lanes) {
  std::vector<double> ends;
  for (const BranchStep& step : steps) {
    int best_lane = 0;
    double best_start = std::numeric_limits<double>::infinity();
    for (int lane = 0; lane < std::min(lanes() + 1, most_lanes); ++lane) {
      double start = lane < lanes() ? ends[last_steps_[lane]] : crossing_microseconds;
      for (const int producer : step.after) {
        const bool crosses = placements_[producer].lane != lane;
        start = std::max(start, ends[producer] + (crosses ? crossing_microseconds : 0));
      }
      if (start < best_start) {
        best_lane = lane;
        best_start = start;
      }
    }
    place(step, best_lane, most_lanes);
    ends.push_back(best_start + step.microseconds);
  }
}

void Branches::place(const BranchStep& step, int lane, int most_lanes) {
  if (lane == lanes()) last_steps_.push_back(-1);
  Placement placement = {lane, last_steps_[lane], {}};
  std::vector<int> seen(most_lanes, -1);
  const auto follow = [&](int earlier) {
    for (int other = 0; other < most_lanes; ++other) {
      seen[other] = std::max(seen[other], seen_[earlier][other]);
    }
    seen[placements_[earlier].lane] = earlier;
  };
  if (placement.previous >= 0) follow(placement.previous);

  std::vector<int> producers = step.after;
  std::ranges::sort(producers, std::greater());  // A later one may imply an earlier one.
  for (const int producer : producers) {
    if (seen[placements_[producer].lane] >= producer) continue;
    placement.others.push_back(producer);
    follow(producer);
  }
  last_steps_[lane] = static_cast<int>(placements_.size());
  placements_.push_back(std::move(placement));
  seen_.push_back(std::move(seen));
}

}  // namespace quench::cuda
