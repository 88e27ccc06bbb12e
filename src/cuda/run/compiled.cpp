#include "cuda/run/compiled.h"

#include <algorithm>
#include <bit>

namespace quench::cuda {

std::string ArgumentBlock::writer_source() const {
  return fmt::format("constexpr int word_count = {};\n#include \"arguments.cuh\"\n",
                     words_per_launch());
}

void ArgumentBlock::fill(std::span<int64_t> words, const Call& call) {
  const auto as_word = [](const void* pointer) { return std::bit_cast<int64_t>(pointer); };
  auto word = std::ranges::copy(call.symbols, words.begin()).out;
  word = std::ranges::transform(call.inputs, word, as_word).out;
  std::ranges::transform(call.outputs, word, as_word);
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
    const Tactic* best = exact ? choice.best.get() : choice.best->padded_for(bucket);
    tactics.push_back(best != nullptr ? best : choice.generated.get());
  }
  return tactics;
}

Branches branch_out(const std::vector<CompiledStep>& steps, const std::vector<Choice>& choices,
                    int most_branches) {
  std::vector<BranchStep> timed;
  for (size_t i = 0; i < steps.size(); ++i) {
    timed.push_back({steps[i].after, choices[i].expected_microseconds()});
  }
  return {timed, most_branches};
}

}  // namespace quench::cuda
