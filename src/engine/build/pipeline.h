#pragma once

#include <memory>

#include "engine/build/monitor.h"
#include "engine/build/signature.h"
#include "engine/plan/plan.h"
#include "engine/settings/settings.h"
#include "import/import.h"
#include "ir/recipes.h"
#include "runtime/device.h"

namespace quench {

struct CompiledPart {
  std::unique_ptr<Program> program;  ///< Null for a call on the host.
  /// What the passes and the schedule added to those of the signature and its host program.
  std::vector<Requirement> requirements;
};

/// The model compiled for one set of shapes.
struct Variant {
  Signature signature;
  std::vector<CompiledPart> parts;  ///< As in the host program.

  const OriginPtr& origin_of(size_t part) const {
    return signature.host_program.parts[part].origin;
  }
};

/// Departures from the usual way, for the engines that judge another.
struct PipelineHooks {
  bool optimises = true;        ///< Whether the passes run.
  bool gates_rounding = false;  ///< See quantize_on_import.
  /// Takes the place of Device::compile.
  std::function<std::unique_ptr<Program>(Schedule, const CompileOptions&)> compile;
  /// Where plugins run, for an engine on the CPU that judges a GPU's.
  std::shared_ptr<Device> plugin_device;
};

/// The way from a model to its programs.
struct Pipeline {
  const onnx::Model& model;
  const Settings& settings;
  Device& device;
  Cache& cache;
  const PipelineHooks& hooks;
  ir::Recipes& recipes;
  bool tunes = true;  ///< See CompileOptions.
  // Both or neither. The first spare the passes, and the second receives those that were used.
  const OptimisedGraphs* known_graphs = nullptr;
  OptimisedGraphs* graphs = nullptr;

  /// Tuned for the profile's shapes, and free to assume what holds at its `opt`.
  Variant compile(const Profile& profile, Monitor& monitor) const;
  /// Right for every shape that the model allows, and quick to build.
  Variant compile_generic(Monitor& monitor) const;
};

ImportOptions import_within(const Profile& profile);

/// That of the generic variant, without compiling it.
Signature generic_signature(const onnx::Model& model);

}  // namespace quench
