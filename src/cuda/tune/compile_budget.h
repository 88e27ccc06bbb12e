#pragma once

#include <cstddef>
#include <vector>

/// Timing a tactic takes a millisecond, but compiling it takes half a second of a core. So a build
/// compiles only so many, and spends them on the regions where the model's time goes.
namespace quench::cuda {

/// Costs are in kernels with a task, such as products. Loop kernels are simpler.
inline constexpr double loop_kernel_cost = 0.2;

/// What one schedule may spend. Each region's first tactic is compiled even beyond that.
double compile_budget(int effort);

/// One region's wish to try more tactics.
struct Bid {
  double microseconds = 0;    ///< How much of a run they could save at most.
  std::vector<double> costs;  ///< Of each, the likeliest first.
};

/// For each bid, how many of its first tactics are granted.
std::vector<size_t> share_budget(const std::vector<Bid>& bids, double budget);

}  // namespace quench::cuda
