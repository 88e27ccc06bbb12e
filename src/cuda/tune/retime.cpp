#include "cuda/tune/retime.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <utility>

#include "cuda/run/launch_plan.h"
#include "cuda/tune/trial_call.h"

namespace quench::cuda {
namespace {

using Clock = std::chrono::steady_clock;
using TacticPtr = std::shared_ptr<const Tactic>;

/// For each effort. The regions that take the most time go first.
constexpr std::array<double, 6> allowed_seconds = {0, 0.5, 2, 3, 10, 60};
/// The steps on either side of a region that are timed with it.
constexpr size_t neighbours = 2;
constexpr size_t longest_window = 40;
constexpr int window_replays = 3;
constexpr int confirming_replays = 8;
/// A new winner changes what is best for its neighbours, so the regions may be taken again.
constexpr int most_passes = 2;
/// What the clock's noise does not explain: for each use, and as a share of the whole window.
constexpr double least_gain_microseconds = 0.08;
constexpr double least_gain_share = 0.004;

/// The steps that are timed for the sake of one region.
struct Window {
  size_t begin = 0;
  size_t end = 0;
  std::vector<size_t> uses;

  explicit Window(const std::vector<size_t>& all_uses, size_t steps)
      : begin(all_uses.front() - std::min(all_uses.front(), neighbours)) {
    for (const size_t use : all_uses) {
      if (use < begin + longest_window) uses.push_back(use);
    }
    end = std::min(uses.back() + neighbours + 1, steps);
  }
};

/// The steps of each region that has rivals.
std::vector<std::vector<size_t>> contested_regions(const std::vector<Choice>& choices) {
  std::map<Digest, std::vector<size_t>> by_key;
  for (size_t step = 0; step < choices.size(); ++step) {
    if (!choices[step].rivals.empty()) by_key[choices[step].key].push_back(step);
  }
  std::vector<std::vector<size_t>> regions;
  for (auto& [key, uses] : by_key) regions.push_back(std::move(uses));
  std::ranges::stable_sort(regions, std::greater(), [&](const std::vector<size_t>& uses) {
    return choices[uses[0]].expected_microseconds() * static_cast<double>(uses.size());
  });
  return regions;
}

/// The model at one tuning point, in one branch.
class ModelTimer {
 public:
  ModelTimer(const Compiled& compiled, const Tuning& tuning)
      : context_(compiled.context()),
        instruments_(compiled.resources->instruments()),
        trial_(compiled, tuning.point),
        one_branch_(branch_out(compiled.steps, tuning.choices, 1)),
        plan_(compiled, Bucket::exactly(tuning.point), one_branch_),
        eviction_bytes_(context_.evicts_weights(compiled.weight_bytes) ? 2 * context_.l2_bytes : 0),
        memory_(allocate_memory(context_, round_up(plan_.bytes()) + eviction_bytes_, "tuning")),
        stopwatch_(context_, instruments_, 2) {
    std::vector<int64_t> words(compiled.arguments.words());
    ArgumentBlock::fill(words, trial_.call());
    copy_memory(arena(), address_of(words.data()), words.size() * sizeof(int64_t), trial_.stream());
    wait_for(trial_.stream());
  }

  /// The tactic must outlive the timer, and need no more workspace than the first choice.
  void use(const Tactic& tactic, const std::vector<size_t>& steps) {
    plan_.substitute(steps, tactic);
  }

  /// The window's time with each tactic. All that comes before it runs too, so that its data and
  /// the cache are as in a real run.
  std::vector<double> time(const Window& window, const std::vector<TacticPtr>& tactics,
                           int replays) {
    const ExecutableGraph lead_in = record([&](GraphRecorder& recorder, Frontier frontier) {
      if (eviction_bytes_ > 0) {
        const Address spare = arena() + round_up(plan_.bytes());
        frontier = instruments_.add_eviction(recorder, spare, eviction_bytes_, frontier);
      }
      return record_steps(recorder, 0, window.begin, stopwatch_.add_stamp(recorder, 0, frontier));
    });
    std::vector<ExecutableGraph> graphs;
    for (const TacticPtr& tactic : tactics) {
      use(*tactic, window.uses);
      graphs.push_back(record([&](GraphRecorder& recorder, const Frontier& start) {
        const Frontier begun = stopwatch_.add_stamp(recorder, 0, start);
        return stopwatch_.add_stamp(recorder, 1,
                                    record_steps(recorder, window.begin, window.end, begun));
      }));
    }
    std::vector<std::vector<double>> samples(graphs.size());
    for (int replay = 0; replay <= replays; ++replay) {
      for (size_t i = 0; i < graphs.size(); ++i) {
        if (replay > 0) lead_in.launch(trial_.stream());  // A graph's first launch is slow.
        const double time = stopwatch_.laps(graphs[i], 2, trial_.stream()).front();
        if (replay > 0) samples[i].push_back(time);
      }
    }
    std::vector<double> times;
    // Whatever else uses the GPU can only add to a time.
    std::ranges::transform(samples, std::back_inserter(times), std::ranges::min);
    return times;
  }

 private:
  Address arena() const { return address_of(memory_.get()); }

  ExecutableGraph record(const GraphRecorder::Recording& recording) const {
    return {context_, trial_.stream(), recording};
  }

  Frontier record_steps(GraphRecorder& recorder, size_t begin, size_t end,
                        Frontier frontier) const {
    for (size_t step = begin; step < end; ++step) {
      frontier = plan_.record_step(recorder, arena(), step, frontier);
    }
    return frontier;
  }

  const Context& context_;
  const Instruments& instruments_;
  TrialCall trial_;
  Branches one_branch_;
  LaunchPlan plan_;
  size_t eviction_bytes_;
  DeviceMemory memory_;
  Stopwatch stopwatch_;
};

/// The first of the tactics stays unless another is clearly faster.
TacticPtr fastest_in(ModelTimer& timer, const Window& window, const std::vector<TacticPtr>& tactics,
                     int replays, const Log& log) {
  const std::vector<double> times = timer.time(window, tactics, replays);
  std::string text;
  for (size_t i = 0; i < times.size(); ++i) {
    text += fmt::format("\n  {:9.2f} us  {}", times[i], tactics[i]->name);
  }
  log(Severity::verbose, "steps {} to {}, with {} uses of step {}:{}", window.begin, window.end - 1,
      window.uses.size(), window.uses[0], text);
  const auto fastest = std::ranges::min_element(times);
  const double margin = std::max(least_gain_microseconds * static_cast<double>(window.uses.size()),
                                 least_gain_share * times[0]);
  return tactics[*fastest < times[0] - margin ? fastest - times.begin() : 0];
}

/// The fastest of many may only have been lucky, so it must then beat the first once more.
TacticPtr winner_in(ModelTimer& timer, const Window& window, const std::vector<TacticPtr>& tactics,
                    const Log& log) {
  TacticPtr fastest = fastest_in(timer, window, tactics, window_replays, log);
  if (fastest == tactics[0]) return fastest;
  return fastest_in(timer, window, {tactics[0], fastest}, confirming_replays, log);
}

/// Other tuning points share the choices that do not depend on the sizes.
void select_everywhere(Compiled& compiled, const Digest key, const TacticPtr& winner) {
  for (Tuning& tuning : compiled.tunings) {
    for (Choice& choice : tuning.choices) {
      if (choice.key == key) choice.best = choice.generated = winner;
    }
  }
}

void retime_at_first_point(Compiled& compiled, const CompileOptions& options) {
  const std::vector<Choice> choices = compiled.tunings.front().choices;
  const std::vector<std::vector<size_t>> regions = contested_regions(choices);
  if (regions.empty()) return;
  const auto end = Clock::now() + std::chrono::duration<double>(
                                      allowed_seconds.at(std::clamp(options.effort, 0, 5)));
  ModelTimer timer(compiled, compiled.tunings.front());
  std::vector<std::vector<TacticPtr>> standings;  // For each region, with its winner first.
  for (const std::vector<size_t>& uses : regions) {
    std::vector<TacticPtr>& tactics = standings.emplace_back(choices[uses[0]].rivals);
    tactics.insert(tactics.begin(), choices[uses[0]].best);
  }
  bool has_changed = true;
  for (int pass = 0; pass < most_passes && std::exchange(has_changed, false); ++pass) {
    for (size_t i = 0; i < regions.size() && Clock::now() <= end; ++i) {
      std::vector<TacticPtr>& tactics = standings[i];
      const TacticPtr winner =
          winner_in(timer, Window(regions[i], choices.size()), tactics, options.log);
      timer.use(*winner, regions[i]);
      has_changed |= winner != tactics[0];
      std::iter_swap(tactics.begin(), std::ranges::find(tactics, winner));
      if (options.progress && pass == 0) {
        options.progress("rematch", static_cast<int>(i) + 1, static_cast<int>(regions.size()));
      }
    }
  }
  for (size_t i = 0; i < regions.size(); ++i) {
    const Choice& choice = choices[regions[i][0]];
    if (standings[i][0] != choice.best) select_everywhere(compiled, choice.key, standings[i][0]);
  }
  options.log(Severity::verbose, "{} regions could be timed again in the model", regions.size());
}

}  // namespace

void retime_in_model(Compiled& compiled, const CompileOptions& options) {
  if (compiled.context().gpu.launches_early()) retime_at_first_point(compiled, options);
  for (Tuning& tuning : compiled.tunings) {
    for (Choice& choice : tuning.choices) choice.rivals.clear();
  }
}

}  // namespace quench::cuda
