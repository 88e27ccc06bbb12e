#pragma once

#include <quench/quench.h>

#include <vector>

#include "engine/internals.h"

namespace quench {

/// The L2 norm of the difference over that of `expected`. Infinite if the shapes differ, or if only
/// one of the two has a NaN or an infinity somewhere.
double relative_error(const Tensor& actual, const Tensor& expected);

/// The nodes that the outputs need and that depend on an input, in an order that can be run.
std::vector<const onnx::Node*> working_nodes(const onnx::Graph& graph);

/// The model on the CPU, in float32 throughout, and without any pass.
Engine make_reference(const onnx::Model& model, std::span<const Sample> samples,
                      const LoadOptions& options);

/// Measures an engine, and engines like it, against the reference on some samples.
class Comparison {
 public:
  /// The samples have been fitted.
  Comparison(Engine engine, std::vector<Sample> samples, const LoadOptions& options);

  const Engine& engine() const { return engine_; }
  const onnx::Model& model() const { return Internals::compiled(engine_).source(); }
  const Settings& settings() const { return Internals::compiled(engine_).settings(); }
  const std::vector<Sample>& samples() const { return samples_; }
  const LoadOptions& options() const { return options_; }

  /// For each sample, that of each output.
  std::vector<std::vector<double>> errors(const Engine& engine) const;
  double worst_error(const Engine& engine) const;

  /// The engine's own settings, but with these nodes at least as precise as given.
  Settings raised(const NodePrecisions& nodes) const;
  /// An untuned engine for the samples' shapes.
  Engine trial(const onnx::Model& model, Settings settings) const;
  double worst_error(const NodePrecisions& nodes) const {
    return worst_error(trial(model(), raised(nodes)));
  }

 private:
  Engine engine_;
  std::vector<Sample> samples_;
  LoadOptions options_;
  std::vector<std::vector<Array>> expected_;
};

}  // namespace quench
