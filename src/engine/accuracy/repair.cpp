// Raises enough of a model to be within the tolerance, then lowers again all that it can.

#include "engine/accuracy/repair.h"

#include <fmt/format.h>
#include <quench/accuracy.h>

#include <algorithm>
#include <numeric>
#include <queue>
#include <ranges>

#include "base/error.h"
#include "engine/accuracy/ranges.h"
#include "engine/accuracy/samples.h"
#include "import/operators.h"
#include "passes/requested_precision.h"

namespace quench {
namespace {

using importer::first_output;

/// Each builds an engine, of which a GPU compiles only the regions that changed.
constexpr int most_trials = 48;
/// Other inputs will give somewhat larger values than the samples do.
constexpr double headroom = 4;
/// The tuned kernels will round a little differently from those of a trial.
constexpr double margin = 0.9;

/// Nodes that are raised or lowered together.
struct Unit {
  NodePrecisions nodes;
  double cost = 1;  ///< Of having it raised.
};

NodePrecisions joined(std::span<const Unit> units) {
  NodePrecisions all;
  for (const Unit& unit : units) {
    for (const auto& [tensor, own] : unit.nodes) {
      for (const auto part : {&NodePrecision::arithmetic, &NodePrecision::result}) {
        std::optional<Precision>& known = all[tensor].*part;
        if (own.*part && (!known || fidelity(*(own.*part)) > fidelity(*known))) known = own.*part;
      }
    }
  }
  return all;
}

/// A step of an engine at a sample's shapes.
struct Work {
  std::vector<OriginPtr> origins;
  double operations = 0;
  std::string precision;
};

std::vector<Work> work_of(const Engine& engine, const Feeds& feeds) {
  std::vector<Dims> shapes;
  for (const TensorInfo& input : engine.inputs()) shapes.push_back(feeds.at(input.name).shape);
  std::vector<int64_t> symbols;
  std::vector<Work> work;
  CompiledModel& model = Internals::compiled(engine);
  const std::shared_ptr<Compilation> compilation = model.compilation();
  for (const CompiledPart& part : model.select(*compilation, shapes, {}, symbols).parts) {
    if (!part.program) continue;
    const std::vector<StepInfo> steps = part.program->steps(symbols);
    const ProgramInfo info = part.program->info(symbols);
    for (size_t i = 0; i < steps.size(); ++i) {
      const RegionCost cost = i < info.steps.size() ? info.steps[i].cost : RegionCost();
      work.push_back({steps[i].origins, cost.operations(symbols), std::string(cost.precision())});
    }
  }
  return work;
}

/// One unit for each step. A node that no step lists, as a view, goes with the next that one does.
std::vector<Unit> steps_as_units(const Comparison& comparison, Precision precision) {
  const std::vector<Work> work = work_of(comparison.engine(), comparison.samples()[0].feeds);
  std::vector<Unit> units(std::max<size_t>(work.size(), 1));
  std::map<std::string, size_t> step_of;
  for (size_t i = 0; i < work.size(); ++i) {
    units[i].cost += work[i].operations;
    for (const OriginPtr& origin : work[i].origins) step_of.emplace(origin->tensor, i);
  }
  const std::vector<const onnx::Node*> nodes = working_nodes(comparison.model().graph);
  size_t step = units.size() - 1;
  for (const onnx::Node* node : nodes | std::views::reverse) {
    const std::string tensor = first_output(*node);
    if (step_of.contains(tensor)) step = step_of.at(tensor);
    units[step].nodes[tensor] = {precision};
  }
  std::erase_if(units, [](const Unit& unit) { return unit.nodes.empty(); });
  return units;
}

/// One unit for each connected stretch of tensors that are too large for half precision. It stores
/// them in float32, and has their readers work in TF32.
std::vector<Unit> large_values_as_units(const Comparison& comparison) {
  const ValueRanges ranges = measure_ranges(comparison);
  const auto is_large = [&](const std::string& tensor) {
    return ranges.contains(tensor) && ranges.at(tensor).magnitude() > largest_half / headroom;
  };
  std::vector<Unit> units;
  std::map<std::string, size_t> unit_of;
  for (const onnx::Node* node : working_nodes(comparison.model().graph)) {
    const auto large_input = std::ranges::find_if(node->inputs, is_large);
    const bool reads_large = large_input != node->inputs.end();
    if (!reads_large && std::ranges::none_of(node->outputs, is_large)) continue;
    const size_t unit =
        reads_large ? unit_of.emplace(*large_input, units.size()).first->second : units.size();
    if (unit == units.size()) units.emplace_back();
    for (const std::string& output : node->outputs) unit_of[output] = unit;
    units[unit].nodes[first_output(*node)] =
        reads_large ? NodePrecision{Precision::tf32} : NodePrecision{.result = Precision::tf32};
  }
  return units;
}

/// Drops runs of units, the dearest first, for as long as the error stays within `aim`. A run that
/// cannot go is halved.
std::vector<Unit> prune(std::vector<Unit> units, const Comparison& comparison, double aim,
                        const Log& log) {
  std::priority_queue<std::tuple<double, size_t, size_t>> runs;
  const auto add_halves = [&](size_t first, size_t end) {
    if (end - first < 2) return;
    const size_t middle = std::midpoint(first, end);
    for (const auto& [from, to] : {std::pair(first, middle), std::pair(middle, end)}) {
      double cost = 0;
      for (size_t i = from; i < to; ++i) cost += units[i].cost;
      runs.emplace(cost, from, to);
    }
  };
  add_halves(0, units.size());
  for (int trial = 0; trial < most_trials && !runs.empty(); ++trial) {
    const auto [cost, first, end] = runs.top();
    runs.pop();
    std::vector<Unit> fewer = units;
    for (size_t i = first; i < end; ++i) fewer[i].nodes.clear();
    const double error = comparison.worst_error(joined(fewer));
    log(trial % 8 == 7 ? Severity::info : Severity::verbose,
        "tolerance, trial {} of at most {}: {} nodes raised, error {:.1e}", trial + 1, most_trials,
        joined(fewer).size(), error);
    if (error <= aim) {
      units = std::move(fewer);
    } else {
      add_halves(first, end);
    }
  }
  return units;
}

/// The precisions to try for the nodes that drift, the cheapest first.
std::vector<Precision> ladder_above(const Settings& settings) {
  std::vector<Precision> ladder = {Precision::tf32, Precision::fp32};
  if (is_quantized(settings.precision) && !is_wide(settings.float_precision)) {
    ladder.insert(ladder.begin(), settings.float_precision);
  }
  return ladder;
}

void tell(const Comparison& comparison, const Engine& repaired, const NodePrecisions& raised,
          const Log& log) {
  std::vector<std::string> names;
  for (const onnx::Node* node : working_nodes(comparison.model().graph)) {
    const auto found = raised.find(first_output(*node));
    if (found == raised.end()) continue;
    const std::optional<Precision> arithmetic = found->second.arithmetic;
    names.push_back(fmt::format(
        "{} {} {}", node->op_type, importer::label_of(*node),
        arithmetic ? fmt::format("to {}", to_string(*arithmetic)) : "to a float32 result"));
  }
  constexpr size_t most_names = 12;
  const size_t count = names.size();
  if (count > most_names) {
    names.resize(most_names);
    names.emplace_back("and others, which `inspect` lists");
  }

  const Feeds& feeds = comparison.samples()[0].feeds;
  double kept = 0;
  double all = 0;
  for (const Work& step : work_of(repaired, feeds)) {
    all += step.operations;
    if (step.precision == to_string(repaired.precision())) kept += step.operations;
  }
  const auto time = [&](const Engine& engine) {
    return std::ranges::min(engine.create_context().benchmark(feeds, {0.02, 0.1, 2}).latencies);
  };
  log(Severity::info,
      "raised {} nodes: {}. {:.1f}% of the products' operations are in {}, and a run takes {:.3g} "
      "ms rather than {:.3g}",
      count, fmt::join(names, ", "), all > 0 ? 100 * kept / all : 100.0,
      to_string(repaired.precision()), time(repaired), time(comparison.engine()));
}

}  // namespace

Engine bring_within_tolerance(const Engine& engine, std::vector<Sample> samples,
                              const LoadOptions& options) {
  const Log log(options.log);
  if (samples.empty()) {
    log(Severity::warning,
        "with no samples, the tolerance is met on generated inputs. Real ones are safer");
    samples = {{generate_feeds(engine), "the generated input"}};
  }
  const Comparison comparison(engine, std::move(samples), options);
  const CompiledModel& compiled = Internals::compiled(engine);
  const double tolerance = comparison.settings().tolerance.value();
  const double initial = comparison.worst_error(engine);
  log(Severity::info, "the error on the samples is {:.1e}, and the tolerance {:g}", initial,
      tolerance);
  if (initial <= tolerance) return engine;

  const std::vector<Unit> large = uses_f16(precisions_of(comparison.settings()))
                                      ? large_values_as_units(comparison)
                                      : std::vector<Unit>();
  std::vector<std::vector<Unit>> candidates;
  if (!large.empty()) candidates.push_back(large);
  for (const Precision precision : ladder_above(comparison.settings())) {
    std::vector<Unit>& units = candidates.emplace_back(steps_as_units(comparison, precision));
    units.insert(units.end(), large.begin(), large.end());
  }

  double least = initial;
  for (const std::vector<Unit>& units : candidates) {
    const double floor = comparison.worst_error(joined(units));
    least = std::min(least, floor);
    if (floor > tolerance) continue;
    for (const auto& chosen :
         {prune(units, comparison, std::max(margin * tolerance, floor), log), units}) {
      Plan plan = compiled.plan();
      plan.settings = comparison.raised(joined(chosen));
      Engine repaired = Internals::make_engine(std::move(plan), compiled.shared_device(), options);
      const double error = comparison.worst_error(repaired);
      if (error > tolerance) continue;
      tell(comparison, repaired, joined(chosen), log);
      log(Severity::info, "the error on the samples is now {:.1e}", error);
      return repaired;
    }
  }
  fail(
      "the tolerance of {:g} cannot be met: even with every node in float32, the error on the "
      "samples is {:.1e}. Allow more, or see where it starts with `quench check`",
      tolerance, least);
}

}  // namespace quench
