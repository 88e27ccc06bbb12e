#include "cuda/run/branches.h"

#include <algorithm>
#include <functional>
#include <limits>

namespace quench::cuda {
namespace {

/// An edge between branches forgoes the early launch, and is slower than one within a branch
/// anyway.
constexpr double crossing_microseconds = 2;

}  // namespace

Branches::Branches(const std::vector<BranchStep>& steps, int most_branches) {
  std::vector<double> ends;
  for (const BranchStep& step : steps) {
    int best_branch = 0;
    double best_start = std::numeric_limits<double>::infinity();
    for (int branch = 0; branch < std::min(count() + 1, most_branches); ++branch) {
      double start = branch < count() ? ends[last_steps_[branch]] : crossing_microseconds;
      for (const int producer : step.after) {
        const bool crosses = placements_[producer].branch != branch;
        start = std::max(start, ends[producer] + (crosses ? crossing_microseconds : 0));
      }
      if (start < best_start) {
        best_branch = branch;
        best_start = start;
      }
    }
    place(step, best_branch, most_branches);
    ends.push_back(best_start + step.microseconds);
  }
}

void Branches::place(const BranchStep& step, int branch, int most_branches) {
  if (branch == count()) last_steps_.push_back(-1);
  Placement placement = {branch, last_steps_[branch], {}};
  std::vector<int> seen(most_branches, -1);
  const auto follow = [&](int earlier) {
    for (int other = 0; other < most_branches; ++other) {
      seen[other] = std::max(seen[other], seen_[earlier][other]);
    }
    seen[placements_[earlier].branch] = earlier;
  };
  if (placement.previous >= 0) follow(placement.previous);

  std::vector<int> producers = step.after;
  std::ranges::sort(producers, std::greater());  // A later one may imply an earlier one.
  for (const int producer : producers) {
    if (seen[placements_[producer].branch] >= producer) continue;
    placement.others.push_back(producer);
    follow(producer);
  }
  last_steps_[branch] = static_cast<int>(placements_.size());
  placements_.push_back(std::move(placement));
  seen_.push_back(std::move(seen));
}

}  // namespace quench::cuda
