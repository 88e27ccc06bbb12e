#include "cuda/tune/chaining.h"

#include <utility>

namespace quench::cuda {
namespace {

/// What the clock's noise does not explain.
constexpr double least_saving = 0.02;

double saving_of(const Choice& chain, const Choice& first, const Choice& second) {
  if (!chain.microseconds || !first.microseconds || !second.microseconds) return 0;
  return (*first.microseconds + *second.microseconds) * (1 - least_saving) - *chain.microseconds;
}

Choice nothing_to_run() {
  const auto tactic = std::make_shared<Tactic>(Tactic{.name = "in the chain before"});
  return {tactic, tactic, 0};
}

}  // namespace

std::vector<Choice> take_faster_chains(std::vector<Choice>& choices, std::span<const int> firsts,
                                       bool is_forced) {
  const size_t steps = choices.size() - firsts.size();
  std::vector<Choice> unused(choices.begin() + static_cast<ptrdiff_t>(steps), choices.end());
  choices.resize(steps);

  // The most that the chains from each one on can save. A chain rules out one that overlaps it.
  const auto next_after = [&](size_t i) {
    return i + 1 < firsts.size() && firsts[i + 1] == firsts[i] + 1 ? i + 2 : i + 1;
  };
  std::vector<double> best(firsts.size() + 1);
  for (size_t i = firsts.size(); i-- > 0;) {
    const double saving = is_forced && !unused[i].best->calls.empty()
                              ? 1
                              : saving_of(unused[i], choices[firsts[i]], choices[firsts[i] + 1]);
    best[i] = std::max(best[i + 1], saving + best[next_after(i)]);
  }
  for (size_t i = 0; i < firsts.size();) {
    if (best[i] == best[i + 1]) {
      ++i;
      continue;
    }
    std::swap(unused[i], choices[firsts[i]]);
    choices[firsts[i]].is_chain = true;
    unused.push_back(std::exchange(choices[firsts[i] + 1], nothing_to_run()));
    i = next_after(i);
  }
  return unused;
}

}  // namespace quench::cuda
