#include "cuda/codegen/kernel_trials.h"

#include <algorithm>
#include <set>

#include "cuda/codegen/gemm/statistics.h"
#include "ir/reference.h"
#include "passes/pipeline.h"
#include "schedule/aliasing.h"
#include "schedule/chains.h"
#include "schedule/parameters.h"
#include "schedule/scheduler.h"
#include "support/compare.h"
#include "support/dice.h"

namespace quench::testing {
namespace {

struct Expectation {
  std::string name;
  std::vector<Tensor> outputs;
  double tolerance = 0;
};

std::vector<int64_t> hints_of(const std::vector<Expr>& symbols) {
  std::vector<int64_t> hints;
  for (const Expr& symbol : symbols) hints.push_back(symbol.hint());
  return hints;
}

std::set<std::vector<int64_t>> sizes_to_try(const Schedule& schedule) {
  std::vector<int64_t> least;
  std::vector<int64_t> most;
  for (const Expr& symbol : schedule.symbols) {
    least.push_back(symbol.range().min);
    most.push_back(std::min(symbol.range().max, 3 * symbol.hint()));
  }
  std::set<std::vector<int64_t>> sizes = {hints_of(schedule.symbols), least, most};
  std::erase_if(sizes, [&](const std::vector<int64_t>& symbols) {
    return !std::ranges::all_of(schedule.requirements,
                                [&](const Requirement& rule) { return rule.holds(symbols); });
  });
  return sizes;
}

}  // namespace

Schedule schedule_of(const Sample& sample, const cuda::Gpu& gpu) {
  Graph graph;
  sample.build(graph);
  if (sample.optimize) optimize(graph, {Target::gpu(), sample.precision});
  Schedule schedule = make_schedule(graph, Target::gpu(), sample.precision);
  cuda::absorb_statistics(schedule, gpu);
  alias_concat_parts(schedule);
  parameterise_factors(schedule);
  if (const std::vector<ChainedRegion> chains = find_chains(schedule);
      sample.chains && !chains.empty()) {
    const auto first = schedule.regions.begin() + chains.back().first;
    *first = chains.back().region;
    schedule.regions.erase(first + 1);
  }
  return schedule;
}

std::vector<cuda::KernelTactic> tactics_of(const Sample& sample, const cuda::Gpu& gpu) {
  const Schedule schedule = schedule_of(sample, gpu);
  const std::vector<int64_t> hints = hints_of(schedule.symbols);
  std::vector<cuda::KernelTactic> tactics;
  for (const Region& region : schedule.regions) {
    std::ranges::move(cuda::kernel_tactics({schedule, region, gpu, hints}),
                      std::back_inserter(tactics));
  }
  return tactics;
}

void expect_right_on_shim(const std::vector<Sample>& samples, const cuda::Gpu& gpu) {
  std::vector<ShimRun> runs;
  std::vector<Expectation> expectations;
  for (const Sample& sample : samples) {
    SCOPED_TRACE(sample.name);
    Graph graph;
    sample.build(graph);
    const Schedule schedule = schedule_of(sample, gpu);
    const auto tuned = runs_of_every_tactic(schedule, {}, hints_of(schedule.symbols), gpu);
    Dice dice(1);
    for (const std::vector<int64_t>& symbols : sizes_to_try(schedule)) {
      std::vector<Tensor> inputs;
      for (const PortInfo& port : schedule.inputs) {
        inputs.push_back(dice.tensor(port.dtype, evaluate(port.shape, symbols)));
      }
      const std::vector<Tensor> outputs = evaluate_graph(graph, inputs);
      for (const ShimRun& run : tuned) {
        runs.push_back({schedule, run.tactics, inputs, symbols, sample.name});
        expectations.push_back({fmt::format("{} at {}", sample.name, to_string(to_shape(symbols))),
                                outputs, default_tolerance(graph, sample.precision)});
      }
    }
  }

  const std::vector<std::vector<Tensor>> results = run_on_shim(runs);
  for (size_t run = 0; run < runs.size(); ++run) {
    const auto& [name, outputs, tolerance] = expectations[run];
    std::string tactics;
    for (const cuda::KernelTactic& tactic : runs[run].tactics) tactics += tactic.name + "; ";
    for (size_t i = 0; i < outputs.size(); ++i) {
      EXPECT_TRUE(is_close(results[run][i], outputs[i], tolerance))
          << "output " << i << " of " << name << " with " << tactics << "\n"
          << to_string(runs[run].schedule);
    }
  }
}

}  // namespace quench::testing
