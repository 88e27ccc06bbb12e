// Compares an engine with the reference, and on a mismatch looks for the node to blame.

#include <fmt/format.h>
#include <quench/accuracy.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "engine/accuracy/audit.h"
#include "engine/accuracy/ranges.h"
#include "engine/accuracy/samples.h"
#include "engine/build/interruption.h"
#include "import/operators.h"
#include "passes/requested_precision.h"

namespace quench {
namespace {

using importer::first_output;

/// The lowest precision of any part: the engine's, a node's or the file's own.
Precision lowest_precision(const Engine& engine) {
  const CompiledModel& compiled = Internals::compiled(engine);
  std::vector<Precision> used = {engine.precision()};
  for (const auto& [tensor, node] : compiled.settings().node_precisions) {
    for (const auto& asked : {node.arithmetic, node.result})
      used.push_back(asked.value_or(used[0]));
  }
  for (const auto& [name, type] : engine.model().survey().tensors) {
    if (type.dtype == DType::f8e4m3fn) used.push_back(Precision::fp8);
    if (is_half(type.dtype))
      used.push_back(type.dtype == DType::f16 ? Precision::fp16 : Precision::bf16);
  }
  return std::ranges::min(used, {}, fidelity);
}

double usual_tolerance(const Engine& engine) {
  constexpr std::array by_fidelity = {2e-1, 1e-1, 5e-2, 1e-2, 3e-3, 1e-4};
  const std::optional<double> own = Internals::compiled(engine).settings().tolerance;
  return own ? *own : by_fidelity.at(fidelity(lowest_precision(engine)));
}

std::string describe(const StepInfo& step) {
  std::vector<std::string_view> names;
  for (const OriginPtr& origin : step.origins) {
    names.emplace_back(origin->node.empty() ? origin->tensor : origin->node);
  }
  constexpr size_t most_names = 6;
  if (names.size() > most_names) names = {names.front(), "...", names.back()};
  return fmt::format("the {} step ({}) of {}", step.kind, step.tactic, fmt::join(names, ", "));
}

/// The least `count` up to `most` for which `fails` holds, given that it holds for `most`.
size_t first_failing(size_t most, const std::function<bool(size_t count)>& fails) {
  return *std::ranges::partition_point(std::views::iota(size_t{0}, most + 1),
                                       [&](size_t count) { return count < most && !fails(count); });
}

class Investigation {
 public:
  /// The comparison has one sample, on which the engine fails.
  Investigation(Comparison comparison, double tolerance)
      : comparison_(std::move(comparison)),
        tolerance_(tolerance),
        ranges_(measure_ranges(comparison_)),
        nodes_(working_nodes(comparison_.model().graph)) {
    for (const onnx::Node* node : nodes_) {
      for (const std::string& output : node->outputs) producers_[output] = node;
    }
  }

  Fault run() const {
    const std::optional<BadStep> bad =
        audit_steps(comparison_.engine(), comparison_.samples()[0].feeds, comparison_.options());
    if (bad) return bad->overflows() ? overflow(*bad) : wrong_step(*bad);
    const size_t count = first_failing(nodes_.size(), [&](size_t lowered) {
      NodePrecisions rest;
      for (const onnx::Node* node : nodes_ | std::views::drop(lowered)) {
        rest[first_output(*node)] = {Precision::fp32};
      }
      return comparison_.worst_error(rest) > tolerance_;
    });
    return count > 0 ? drift(*nodes_[count - 1]) : wrong_in_float32();
  }

 private:
  const onnx::Node* producer(const std::string& tensor) const {
    const auto found = producers_.find(tensor);
    return found != producers_.end() && !tensor.empty() ? found->second : nullptr;
  }

  ValueRange range_of(const std::string& tensor) const {
    const auto found = ranges_.find(tensor);
    return found != ranges_.end() && found->second.low <= found->second.high ? found->second
                                                                             : ValueRange{0, 0};
  }

  Fault fault_at(const onnx::Node* node, Fault::Kind kind) const {
    if (node == nullptr) return {kind};
    const std::string tensor = first_output(*node);
    const auto [low, high] = range_of(tensor);
    return {kind, node->name.empty() ? tensor : node->name, node->op_type, tensor, low, high};
  }

  /// The node at which the values that this step cannot hold first grew so large.
  const onnx::Node* source_of_overflow(const BadStep& bad) const {
    // A mask may be far larger than what overflowed, and yet harmless.
    const double unrelated = 1000 * bad.magnitude;
    const auto is_large = [&](const std::string& tensor) {
      const double magnitude = range_of(tensor).magnitude();
      return producer(tensor) != nullptr && magnitude > largest_half && magnitude < unrelated;
    };
    std::vector<std::string> suspects;
    if (bad.result) suspects.push_back(bad.result->tensor);
    for (const OriginPtr& origin : bad.step.origins) suspects.push_back(origin->tensor);
    const onnx::Node* node = suspects.empty() ? nullptr : producer(suspects[0]);
    // What only converts its input, as attention does, is not large itself.
    if (node != nullptr) suspects.insert(suspects.end(), node->inputs.begin(), node->inputs.end());
    // A step also does the work of later nodes that it does not list, such as merged products.
    for (auto later = std::ranges::find(nodes_, node); later != nodes_.end(); ++later) {
      suspects.push_back(first_output(**later));
    }
    for (auto large = std::ranges::find_if(suspects, is_large); large != suspects.end();
         large = std::ranges::find_if(suspects, is_large)) {
      node = producer(*large);
      suspects = node->inputs;
    }
    return node;
  }

  Fault overflow(const BadStep& bad) const {
    Fault fault = fault_at(source_of_overflow(bad), Fault::Kind::overflow);
    fault.explanation =
        fmt::format("Half precision ends at 65504, so {} gives infinities.", describe(bad.step));
    fault.remedy = fmt::format(
        "Build with a tolerance (--tolerance {:g}), which keeps these values in float32, or in "
        "bf16 or tf32 precision.",
        tolerance_);
    return fault;
  }

  Fault drift(const onnx::Node& node) const {
    Fault fault = fault_at(&node, Fault::Kind::drift);
    fault.explanation =
        "Every kernel is right, but precision is lost. With this node and all after it in float32 "
        "the outputs are within the tolerance; with only those after it they are not.";
    fault.remedy = fmt::format(
        "Build with a tolerance (--tolerance {:g}), which raises the nodes that need it, or in a "
        "higher precision.",
        tolerance_);
    return fault;
  }

  Fault wrong_step(const BadStep& bad) const {
    const OriginPtr origin = bad.step.origins.empty() ? bad.result : bad.step.origins.front();
    Fault fault = fault_at(origin ? producer(origin->tensor) : nullptr, Fault::Kind::wrong);
    fault.explanation = fmt::format(
        "This is a wrong kernel, not lost precision: on the inputs that it had, {} is off by "
        "{:.1e}.",
        describe(bad.step), bad.error);
    fault.remedy = "Please report this, with the model. Another effort may choose another kernel.";
    return fault;
  }

  /// Cuts the model short until the difference appears.
  Fault wrong_in_float32() const {
    std::vector<const onnx::Node*> nodes = nodes_;
    std::erase_if(nodes, [&](auto* node) { return !ranges_.contains(first_output(*node)); });
    const auto is_off = [&](size_t last) {
      onnx::Model cut = comparison_.model();
      cut.graph.outputs = {{first_output(*nodes[last])}};
      const Engine engine = comparison_.trial(cut, {.precision = Precision::fp32});
      return Comparison(engine, comparison_.samples(), comparison_.options()).worst_error(engine) >
             tolerance_;
    };
    Fault fault = fault_at(nodes.empty() ? nullptr : nodes[first_failing(nodes.size() - 1, is_off)],
                           Fault::Kind::wrong);
    fault.explanation =
        "The difference stays with every node in float32. Either the model magnifies the last bits "
        "of float32 here, or Quench has compiled it wrongly.";
    fault.remedy = "Unless the model explains it, please report this, with the model.";
    return fault;
  }

  Comparison comparison_;
  double tolerance_;
  ValueRanges ranges_;
  std::vector<const onnx::Node*> nodes_;
  std::map<std::string, const onnx::Node*> producers_;
};

CheckReport check_outputs(const Engine& engine, const CheckOptions& options) {
  check_tolerance(options.tolerance);
  std::vector<Sample> samples = fit_samples(*Internals::compiled(engine).source(), options.samples);
  if (samples.empty()) samples = {{generate_feeds(engine), "the generated input"}};
  CheckReport report = {.tolerance =
                            options.tolerance ? *options.tolerance : usual_tolerance(engine)};
  for (const TensorInfo& output : engine.outputs()) report.outputs.push_back({output.name});

  report.warnings = generated_input_warnings(Internals::compiled(engine).settings());

  const auto errors = Comparison(engine, samples, options).errors(engine);
  size_t worst_sample = 0;
  double worst = 0;
  for (size_t sample = 0; sample < errors.size(); ++sample) {
    for (size_t i = 0; i < report.outputs.size(); ++i) {
      const OutputError& own = errors[sample][i];
      CheckReport::Output& output = report.outputs[i];
      output.error = std::max(output.error, own.allowing_ties);
      output.elementwise_error = std::max(output.elementwise_error, own.elementwise);
      if (own.allowing_ties > worst) worst_sample = sample;
      worst = std::max(worst, own.allowing_ties);
    }
  }
  if (worst <= report.tolerance) return report;
  Log(options.log)(Severity::info, "the outputs differ on {}. Looking for the cause",
                   samples[worst_sample].name);
  report.fault = Investigation({engine, {samples[worst_sample]}, options}, report.tolerance).run();
  return report;
}

}  // namespace

CheckReport check(const Engine& engine, const CheckOptions& options) {
  return interruptibly(options, [&](const auto& heard) { return check_outputs(engine, heard); });
}

std::string_view to_string(Fault::Kind kind) {
  constexpr std::array<std::string_view, 3> names = {"overflow", "drift", "wrong"};
  return names.at(static_cast<size_t>(kind));
}

}  // namespace quench
