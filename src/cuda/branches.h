#pragma once

#include <cstddef>
#include <vector>

namespace quench::cuda {

struct BranchStep {
  std::vector<int> after;  ///< The earlier steps whose results it needs.
  double microseconds = 1;
};

/// Steps dealt out to a few lanes that run side by side. Each lane runs its steps in order.
class Branches {
 public:
  struct Placement {
    int lane = 0;
    int previous = -1;        ///< The step before it in its lane, if any.
    std::vector<int> others;  ///< Steps of other lanes to wait for; none is implied by the rest.
  };

  Branches() = default;
  /// A step leaves its producer's lane only to gain more time than crossing lanes costs.
  Branches(const std::vector<BranchStep>& steps, int most_lanes);

  const Placement& operator[](size_t step) const { return placements_[step]; }
  int lanes() const { return static_cast<int>(last_steps_.size()); }
  /// The last step of each lane.
  const std::vector<int>& last_steps() const { return last_steps_; }
  bool finishes_before(int earlier, int later) const {
    return seen_[later][placements_[earlier].lane] >= earlier;
  }

 private:
  void place(const BranchStep& step, int lane, int most_lanes);

  std::vector<Placement> placements_;
  std::vector<int> last_steps_;
  /// For each step and lane, the last step of that lane that is sure to finish before it starts.
  std::vector<std::vector<int>> seen_;
};

}  // namespace quench::cuda
