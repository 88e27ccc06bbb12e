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

Choice nothing_to_run(const ChainPlace& place) {
  const auto tactic = std::make_shared<Tactic>(
      Tactic{.name = place.is_prologue ? "in the chain after" : "in the chain before"});
  return {tactic, tactic, 0};
}

}  // namespace

std::vector<Choice> take_faster_chains(std::vector<Choice>& choices,
                                       std::span<const ChainPlace> places, bool is_forced) {
  const size_t steps = choices.size() - places.size();
  std::vector<Choice> unused(choices.begin() + static_cast<ptrdiff_t>(steps), choices.end());
  choices.resize(steps);

  // The most that the chains from each one on can save. A chain rules out one that overlaps it.
  const auto next_after = [&](size_t i) {
    return i + 1 < places.size() && places[i + 1].first == places[i].first + 1 ? i + 2 : i + 1;
  };
  std::vector<double> best(places.size() + 1);
  for (size_t i = places.size(); i-- > 0;) {
    const double saving =
        is_forced && !unused[i].best->calls.empty()
            ? 1
            : saving_of(unused[i], choices[places[i].first], choices[places[i].first + 1]);
    best[i] = std::max(best[i + 1], saving + best[next_after(i)]);
  }
  for (size_t i = 0; i < places.size();) {
    if (best[i] == best[i + 1]) {
      ++i;
      continue;
    }
    const ChainPlace& place = places[i];
    Choice& running = choices[place.running_step()];
    Choice& absorbed = choices[place.first + (place.is_prologue ? 0 : 1)];
    std::swap(unused[i], running);
    running.chain = i;
    unused.push_back(std::exchange(absorbed, nothing_to_run(place)));
    i = next_after(i);
  }
  return unused;
}

}  // namespace quench::cuda
