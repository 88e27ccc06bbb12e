#include "cuda/compiled.h"

#include <algorithm>

namespace quench::cuda {

std::string ArgumentBlock::writer_source() const {
  return fmt::format("constexpr int word_count = {};\n#include \"arguments.cuh\"\n", words());
}

std::vector<const Tactic*> Compiled::tactics_for(const Bucket& bucket) const {
  const Tuning& tuning = tuning_for(bucket);
  const auto is_as_tuned = [&](int id) {
    return bucket.low[id] == tuning.point[id] && bucket.high[id] == tuning.point[id];
  };
  std::vector<const Tactic*> tactics;
  for (size_t i = 0; i < steps.size(); ++i) {
    const Choice& choice = tuning.choices[i];
    const bool exact = std::ranges::all_of(steps[i].symbols, is_as_tuned);
    tactics.push_back(exact ? choice.best.get() : choice.generated.get());
  }
  return tactics;
}

Branches branch_out(const std::vector<Step>& steps, const std::vector<Choice>& choices, int lanes) {
  std::vector<BranchStep> timed;
  for (size_t i = 0; i < steps.size(); ++i) {
    timed.push_back({steps[i].after, choices[i].microseconds});
  }
  return {timed, lanes};
}

}  // namespace quench::cuda
