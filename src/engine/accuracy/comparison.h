#pragma once

#include <quench/quench.h>

#include <optional>
#include <span>
#include <vector>

#include "engine/accuracy/selections.h"
#include "engine/build/internals.h"

namespace quench {

/// The L2 norm of the difference over that of `expected`. Infinite if the shapes differ, or if only
/// one of the two has a NaN or an infinity somewhere.
double relative_error(const Tensor& actual, const Tensor& expected);

/// The nodes that the outputs need and that depend on an input, in an order that can be run.
std::vector<const onnx::Node*> working_nodes(const onnx::Graph& graph);

struct OutputError {
  double elementwise = 0;
  double allowing_ties = 0;  ///< The same, or less where the reference could follow a near-tie.
};

/// Measures an engine, and engines like it, against the reference on some samples.
class Comparison {
 public:
  /// The samples have been fitted.
  Comparison(Engine engine, std::vector<Sample> samples, const LoadOptions& options);

  const Engine& engine() const { return engine_; }
  const onnx::Model& model() const { return *model_; }
  const Settings& settings() const { return Internals::compiled(engine_).settings(); }
  const std::vector<Sample>& samples() const { return samples_; }
  const LoadOptions& options() const { return options_; }

  /// That model on the CPU, in float32 throughout, and without any pass. Its plugins run where the
  /// engine's do.
  Engine reference_for(const onnx::Model& model) const;

  /// For each sample, that of each output.
  std::vector<std::vector<OutputError>> errors(const Engine& engine) const;
  double worst_error(const Engine& engine) const;

  /// The engine's own settings, but with these nodes at least as precise as given.
  Settings raised(const NodePrecisions& nodes) const;
  /// An untuned engine for the samples' shapes.
  Engine trial(const onnx::Model& model, Settings settings) const;
  double worst_error(const NodePrecisions& nodes) const {
    return worst_error(trial(selections_.observed(model()), raised(nodes)));
  }

 private:
  /// The same kernels, with the indices of the selections as more outputs.
  Engine observer_of(const Engine& engine) const;
  /// The reference that is given those indices.
  const Engine& follower() const;
  void allow_for_ties(size_t sample, std::span<const Array> outputs, std::span<const Array> indices,
                      std::span<OutputError> errors) const;

  Engine engine_;
  std::shared_ptr<const onnx::Model> model_ = Internals::compiled(engine_).source();
  std::vector<Sample> samples_;
  LoadOptions options_;
  Selections selections_;
  /// For each sample, the reference's outputs and then the indices of its selections.
  std::vector<std::vector<Array>> expected_;
  mutable std::optional<Engine> follower_;
};

}  // namespace quench
