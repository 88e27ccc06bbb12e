#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "runtime/device.h"
#include "support/random_graph.h"

/// Judging the passes, the scheduler and a back end by the reference evaluator.
namespace quench::testing {

/// Runs a compiled schedule on host tensors. The outputs are allocated, and hold rubbish.
using Run = std::function<void(std::span<const int64_t> symbols, const std::vector<Tensor>& inputs,
                               const std::vector<Tensor>& outputs)>;
/// Compiles a schedule.
using Runner = std::function<Run(const Schedule&)>;

/// Also checks that nothing is written just outside an output.
Runner runner_on(const std::shared_ptr<Device>& device, const CompileOptions& options = {});
Runner cpu_runner();

/// A GPU's, less the two forms of region that the CPU back end cannot run.
inline Target gpu_like_target(int multiprocessors = 132) {
  Target target = Target::gpu(multiprocessors);
  target.pairs_columns = target.attention_copies_cache = false;
  return target;
}

struct Trial {
  Target target = Target::cpu();
  Precision precision = Precision::fp32;
  bool optimize = true;
  /// Values of the symbols. If empty: the hints, the least, and one seeded choice.
  std::vector<std::vector<int64_t>> sizes;
  /// Makes the inputs for some values of the symbols. If empty they come from Dice::tensor.
  std::function<std::vector<Tensor>(std::span<const int64_t> symbols)> inputs;
  uint64_t seed = 0;
  /// As for `is_close`. By default it follows from the precision and the graph's types.
  std::optional<double> tolerance;
  /// Of random graphs. For a large one the CPU back end, without the passes, is the reference.
  Scale scale = Scale::small;
};

/// Evaluates the graph with the reference, then optimises it in place, schedules and runs it, and
/// compares. A failure prints the graph before and after, and the schedule.
::testing::AssertionResult matches_reference(Graph& graph, const Runner& runner,
                                             const Trial& trial = {});

/// Floats may differ by `tolerance` times the largest finite expected magnitude, or times 1 if that
/// is more. Infinities, NaNs and other types must be the same.
::testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance);

/// Some tens of roundings in the coarsest type that is involved.
double default_tolerance(const Graph& graph, Precision precision);

/// The number in an environment variable.
int64_t setting(const char* name, int64_t otherwise);

/// Runs the schedule once, on outputs of its own.
std::vector<Tensor> run_schedule(const Schedule& schedule, const Run& run,
                                 std::span<const int64_t> symbols,
                                 const std::vector<Tensor>& inputs);

/// `matches_reference` on `count` random graphs, with the trial's seed as the first. The variables
/// QUENCH_TEST_GRAPHS and QUENCH_TEST_SEED override the two. Each mismatch fails the current test.
void check_random_graphs(const Runner& runner, Trial trial, int count);

}  // namespace quench::testing
