#pragma once

#include <cstddef>
#include <vector>

namespace quench::cuda {

struct BranchStep {
  std::vector<int> after;  ///< The earlier steps whose results it needs.
  double microseconds = 1;
};

/// Steps dealt out to a few branches that run side by side. Each branch runs its steps in order.
class Branches {
 public:
  struct Placement {
    int branch = 0;
    int previous = -1;        ///< The step before it in its branch, if any.
    std::vector<int> others;  ///< Steps of other branches to wait for; none is implied by the rest.
  };

  Branches() = default;
  /// A step leaves its producer's branch only to gain more time than crossing branches costs.
  Branches(const std::vector<BranchStep>& steps, int most_branches);

  const Placement& operator[](size_t step) const { return placements_[step]; }
  int count() const { return static_cast<int>(last_steps_.size()); }
  /// The last step of each branch.
  const std::vector<int>& last_steps() const { return last_steps_; }
  bool finishes_before(int earlier, int later) const {
    return seen_[later][placements_[earlier].branch] >= earlier;
  }

 private:
  void place(const BranchStep& step, int branch, int most_branches);

  std::vector<Placement> placements_;
  std::vector<int> last_steps_;
  /// For each step and branch, the last step of that branch that is sure to finish before it
  /// starts.
  std::vector<std::vector<int>> seen_;
};

}  // namespace quench::cuda
