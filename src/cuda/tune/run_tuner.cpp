#include "cuda/tune/run_tuner.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <span>

#include "cuda/run/executor.h"
#include "cuda/run/launch_plan.h"
#include "cuda/tune/trial_call.h"

namespace quench::cuda {
namespace {

constexpr std::array branch_counts = {1, 2, 4};
/// More branches must save this share of the time, and as much more as the second if they double
/// the arena.
constexpr double least_gain = 0.005;
constexpr double gain_worth_the_arena = 0.015;
constexpr int most_runs = 15;
constexpr int fewest_runs = 3;
constexpr double enough_microseconds = 50'000;

struct Trial {
  double microseconds = 0;
  size_t arena_bytes = 0;
};

/// Times the whole model after each of `count` calls of `configure`, by the host's clock, so that
/// the cost of launching counts. They take turns, as the GPU's clock falls under load.
std::vector<Trial> try_each(const Compiled& compiled, const Tuning& tuning, size_t count,
                            const std::function<void(size_t)>& configure) {
  std::vector<Trial> trials(count);
  for (size_t i = 0; i < count; ++i) {
    configure(i);
    trials[i].arena_bytes =
        LaunchPlan(compiled, compiled.buckets.bucket_of(tuning.point), tuning.branches).bytes();
  }
  const size_t bytes = std::ranges::max(trials, {}, &Trial::arena_bytes).arena_bytes;
  const DeviceMemory arena = allocate_memory(compiled.context(), bytes, "tuning");
  const TrialCall trial(compiled, tuning.point);
  Call call = trial.call();
  call.lent_arena = {static_cast<std::byte*>(arena.get()), bytes};
  const auto run = [&](Executor& executor) {
    const auto start = std::chrono::steady_clock::now();
    executor.run(call);
    wait_for(trial.stream());
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
        .count();
  };

  std::vector<std::unique_ptr<Executor>> executors;
  for (size_t i = 0; i < count; ++i) {
    configure(i);
    run(*executors.emplace_back(make_executor(compiled)));  // Records its graph.
  }
  std::vector<std::vector<double>> samples(count);
  double total = 0;
  for (int turn = 0; turn < fewest_runs || (turn < most_runs && total < enough_microseconds);
       ++turn) {
    for (size_t i = 0; i < count; ++i) samples[i].push_back(run(*executors[i]));
    total += samples[0].back();
  }
  for (size_t i = 0; i < count; ++i) trials[i].microseconds = median(samples[i]);
  return trials;
}

int fastest_branch_count(const Compiled& compiled, Tuning& tuning, const Log& log) {
  const auto configure = [&](size_t i) {
    tuning.branches = branch_out(compiled.steps, tuning.choices, branch_counts.at(i));
  };
  const bool is_wide = branch_out(compiled.steps, tuning.choices, branch_counts.back()).count() > 2;
  const size_t count = branch_counts.size() - (is_wide ? 0 : 1);
  const std::vector<Trial> trials = try_each(compiled, tuning, count, configure);
  size_t best = 0;
  for (size_t i = 0; i < count; ++i) {
    log(Severity::verbose, "{:.1f} us with at most {} branches side by side",
        trials[i].microseconds, branch_counts.at(i));
    const double growth =
        static_cast<double>(trials[i].arena_bytes) / static_cast<double>(trials[best].arena_bytes);
    const double gain = least_gain + gain_worth_the_arena * std::clamp(growth - 1, 0.0, 1.0);
    if (trials[i].microseconds < trials[best].microseconds * (1 - gain)) best = i;
  }
  return branch_counts.at(best);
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
  const std::vector<Trial> trials =
      try_each(compiled, tuning, 2, [&](size_t i) { tuning.prefetches = i == 1; });
  log(Severity::verbose, "{:.1f} us without prefetching weights, {:.1f} us with",
      trials[0].microseconds, trials[1].microseconds);
  return trials[1].microseconds < trials[0].microseconds;
}

}  // namespace

void tune_prefetching(Compiled& compiled, const CompileOptions& options) {
  for (Tuning& tuning : compiled.tunings) {
    tuning.branches = branch_out(compiled.steps, tuning.choices, 1);
  }
  if (options.effort == 0) return;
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
