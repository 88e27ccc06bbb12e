#pragma once

#include <quench/quench.h>

#include "engine/build/compiled_model.h"

namespace quench {

/// What the public classes keep from everyone outside this folder.
struct Internals {
  /// The engine goes on using the plan's weights where they lie.
  static Engine make_engine(Plan plan, std::shared_ptr<Device> device, const LoadOptions& options,
                            const PipelineHooks& hooks = {});
  static CompiledModel& compiled(const Engine& engine);
  static Runner& runner(const Context& context) { return *context.runner_; }
  static Model make_model(onnx::Model source) { return Model(std::move(source)); }
  static const onnx::Model& source(const Model& model) { return *model.model_; }
};

/// As Engine::run, for results that are compared. See Runner::fix_draws.
std::vector<Array> run_with_fixed_draws(const Engine& engine, const Feeds& feeds);

}  // namespace quench
