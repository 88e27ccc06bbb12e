#include "cuda/tune/run_tuner.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <span>

#include "cuda/run/executor.h"
#include "cuda/tune/trial_call.h"

namespace quench::cuda {
namespace {

constexpr std::array branch_counts = {1, 2, 4};
/// More branches need more memory, so they must save this share of the time.
constexpr double least_gain = 0.02;
constexpr int most_runs = 15;
constexpr int fewest_runs = 3;
constexpr double enough_microseconds = 50'000;

/// By the host's clock, so that the cost of launching counts.
double microseconds_of(Executor& executor, const TrialCall& trial) {
  const auto run = [&] {
    const auto start = std::chrono::steady_clock::now();
    executor.run(trial.call());
    wait_for(trial.stream());
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
        .count();
  };
  run();
  std::vector<double> times;
  double total = 0;
  while (times.size() < fewest_runs || (times.size() < most_runs && total < enough_microseconds)) {
    total += times.emplace_back(run());
  }
  return median(times);
}

int fastest_branch_count(const Compiled& compiled, Tuning& tuning, const Log& log) {
  const TrialCall call(compiled, tuning.point);
  int best = 1;
  double best_time = std::numeric_limits<double>::infinity();
  for (const int most_branches : branch_counts) {
    tuning.branches = branch_out(compiled.steps, tuning.choices, most_branches);
    const double time = microseconds_of(*make_executor(compiled), call);
    log(Severity::verbose, "{:.1f} us with at most {} branches side by side", time, most_branches);
    if (time < best_time * (1 - least_gain)) {
      best = most_branches;
      best_time = time;
    }
    if (tuning.branches.count() < most_branches) break;
  }
  return best;
}

Digest key_of(std::string text, const Compiled& compiled, const Tuning& tuning) {
  for (size_t i = 0; i < compiled.steps.size(); ++i) {
    text += fmt::format("\n{}:", tuning.choices[i].key.hex());
    for (const int earlier : compiled.steps[i].after) text += fmt::format(" {}", earlier);
  }
  return digest_of(text);
}

/// One of the answers, from the cache or else from `measure`.
int recall_or(const CompileOptions& options, const Digest& key, std::span<const int> answers,
              const std::function<int()>& measure) {
  Cache no_cache;
  Cache& cache = options.cache != nullptr ? *options.cache : no_cache;
  const Bytes entry = cache.find(Cache::Kind::tactic, key).value_or(Bytes());
  const auto known =
      std::ranges::find(answers, entry.text(), [](int answer) { return std::to_string(answer); });
  if (known == answers.end() && !options.tunes) return answers.front();
  const int answer = known != answers.end() ? *known : measure();
  cache.store(Cache::Kind::tactic, key, Bytes::copy_of(std::to_string(answer)));
  return answer;
}

int branch_count(const Compiled& compiled, Tuning& tuning, const CompileOptions& options) {
  if (const std::optional<int> forced = compiled.resources->switches.most_branches) return *forced;
  if (options.effort == 0 || branch_out(compiled.steps, tuning.choices, 2).count() < 2) return 1;
  return recall_or(options, key_of("lanes", compiled, tuning), branch_counts,
                   [&] { return fastest_branch_count(compiled, tuning, options.log); });
}

bool prefetching_pays(const Compiled& compiled, Tuning& tuning, const Log& log) {
  const TrialCall call(compiled, tuning.point);
  std::array<double, 2> times = {};
  for (const bool prefetches : {false, true}) {
    tuning.prefetches = prefetches;
    times.at(prefetches ? 1 : 0) = microseconds_of(*make_executor(compiled), call);
  }
  log(Severity::verbose, "{:.1f} us without prefetching weights, {:.1f} us with", times[0],
      times[1]);
  return times[1] < times[0];
}

}  // namespace

void tune_prefetching(Compiled& compiled, const CompileOptions& options) {
  for (Tuning& tuning : compiled.tunings) {
    tuning.branches = branch_out(compiled.steps, tuning.choices, 1);
  }
  if (options.effort == 0 || !compiled.context().gpu.launches_early()) return;
  for (Tuning& tuning : compiled.tunings) {
    const auto measure = [&] { return prefetching_pays(compiled, tuning, options.log) ? 1 : 0; };
    const Digest key = key_of("prefetching", compiled, tuning);
    tuning.prefetches = recall_or(options, key, std::array{0, 1}, measure) == 1;
  }
}

void tune_branches(Compiled& compiled, const CompileOptions& options) {
  for (Tuning& tuning : compiled.tunings) {
    tuning.branches = branch_out(compiled.steps, tuning.choices, 1);
  }
  int done = 0;
  for (Tuning& tuning : compiled.tunings) {
    const int most_branches = branch_count(compiled, tuning, options);
    tuning.branches = branch_out(compiled.steps, tuning.choices, most_branches);
    if (options.progress) {
      options.progress("tune branches", ++done, static_cast<int>(compiled.tunings.size()));
    }
  }
}

}  // namespace quench::cuda
