#include "cuda/tune/compile_budget.h"

#include <algorithm>
#include <array>
#include <limits>
#include <queue>

namespace quench::cuda {

double compile_budget(int effort) {
  constexpr std::array<double, 6> budgets = {0,   60,   160,
                                             320, 1000, std::numeric_limits<double>::infinity()};
  return budgets.at(std::clamp(effort, 0, 5));
}

std::vector<size_t> share_budget(const std::vector<Bid>& bids, double budget) {
  std::vector<size_t> granted(bids.size());
  std::priority_queue<std::pair<double, size_t>> queue;
  const auto offer_next = [&](size_t i) {
    if (granted[i] == bids[i].costs.size()) return;
    // Of n equally likely tactics, the last is the best one time in n.
    const double gain = bids[i].microseconds / static_cast<double>(granted[i] + 2);
    queue.emplace(gain / std::max(bids[i].costs[granted[i]], 1e-6), i);
  };
  for (size_t i = 0; i < bids.size(); ++i) offer_next(i);
  while (!queue.empty()) {
    const size_t i = queue.top().second;
    queue.pop();
    const double cost = bids[i].costs[granted[i]];
    if (cost > std::max(budget, 0.0)) continue;
    budget -= cost;
    ++granted[i];
    offer_next(i);
  }
  return granted;
}

}  // namespace quench::cuda
