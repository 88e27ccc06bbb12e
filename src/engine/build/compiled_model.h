#pragma once

#include <quench/quench.h>

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "base/fork.h"
#include "engine/build/optional_inputs.h"
#include "engine/build/pipeline.h"
#include "engine/build/random_sequence.h"
#include "engine/plan/plan.h"
#include "engine/weights/named_weights.h"
#include "engine/weights/recipe_program.h"
#include "engine/weights/run_gate.h"

namespace quench {

/// A model's variants: one for each profile, or a default one if there is no profile, and a generic
/// one that is built when some shapes first fit no other. A refit that cannot keep them makes
/// another, and this one lives on until every context has moved over.
struct Compilation {
  Compilation(onnx::Model source, std::shared_ptr<Device> device)
      : model(std::make_shared<HeldModel>(std::move(source), std::move(device))) {}
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;
  ~Compilation() { model->stop_copying(); }

  std::shared_ptr<HeldModel> model;
  ir::Recipes recipes;
  std::vector<Variant> variants;
  OptimisedGraphs graphs;  ///< Of those.
  /// Absent if the model can be imported only within its profiles; `generic_obstacle` says why.
  std::optional<Signature> generic_signature;
  std::string generic_obstacle;

  LongLock lock;  ///< Held to use the recipes, as building the generic variant and a refit do.
  std::unique_ptr<const Variant> generic_owner;
  std::atomic<const Variant*> generic = nullptr;
  std::unique_ptr<RecipeProgram> recipe_program;  ///< That of the last refit.
};

/// A model, compiled for one device. Thread-safe.
class CompiledModel {
 public:
  /// Building and loading differ only in how much the plan has learned.
  CompiledModel(Plan plan, std::shared_ptr<Device> device, const LoadOptions& options,
                PipelineHooks hooks = {});

  /// Ends the dependence on the model's files. Not thread-safe.
  void own_weights() const { compilation()->model->own_weights(); }
  /// To make other engines from, and so without the optimised graphs.
  Plan plan() const;
  Plan plan_to_save() const;
  Plan plan_without(const std::vector<std::string>& names) const;

  /// With the weights as they are now.
  std::shared_ptr<const onnx::Model> source() const { return compilation()->model->get(); }
  const std::vector<std::string>& optional_inputs() const { return optional_inputs_; }
  const Settings& settings() const { return settings_; }
  const Ports& ports() const { return ports_; }
  const Ports& ports_within_profiles() const { return ports_within_profiles_; }
  /// By the positions of each output and its input.
  const std::map<size_t, size_t>& state() const { return state_; }
  RandomSequence& random_sequence() { return random_sequence_; }
  WiderEngines& wider_engines() { return wider_engines_; }
  const Log& log() const { return log_; }
  Device& device() const { return *device_; }
  const std::shared_ptr<Device>& shared_device() const { return device_; }

  std::shared_ptr<Compilation> compilation() const;
  bool is_current(const Compilation& compilation) const { return &compilation == current_; }
  RunGate& gate() { return gate_; }

  const NamedWeights& weights() const { return weights_; }
  std::set<size_t> missing_weights() const;
  void require_weights() const {
    if (lacks_weights_) fail_for_missing_weights();
  }
  /// See Engine::refit. `whole`, if given, is the model that the arrays are the weights of.
  RefitReport refit(const NamedArrays& arrays, const onnx::Model* whole,
                    std::optional<Stream> given_stream);

  /// See Engine::complete_shapes.
  std::vector<Dims> complete_shapes(const Shapes& given) const;

  /// The best variant for these input shapes; sets its `symbols`. Throws Error if the model does
  /// not allow them.
  const Variant& select(Compilation& among, const std::vector<Dims>& shapes,
                        std::optional<size_t> preferred, std::vector<int64_t>& symbols);
  /// The same, with the variant that assumes nothing.
  const Variant& select_generic(Compilation& among, const std::vector<Dims>& shapes,
                                std::vector<int64_t>& symbols);

 private:
  std::shared_ptr<Compilation> compile(onnx::Model model, const OptimisedGraphs& known,
                                       const Monitor::Progress& progress, bool tunes);
  std::vector<Variant> compile_profiles(const Pipeline& pipeline,
                                        const Monitor::Progress& progress) const;
  void describe();
  const Variant& generic_variant(Compilation& among, const std::vector<Dims>& shapes);
  void bind_or_fail(const Signature& signature, const std::vector<Dims>& shapes,
                    std::vector<int64_t>& symbols) const;

  /// Says why not, if it cannot.
  std::optional<std::string> refit_in_place(const WeightContents& weights, Stream stream);
  void rebuild(onnx::Model model);
  void fail_for_missing_weights() const;

  Settings settings_;
  PipelineHooks hooks_;
  Log log_;
  std::filesystem::path dump_folder_;
  RandomSequence random_sequence_;
  WiderEngines wider_engines_;
  std::shared_ptr<Device> device_;
  std::filesystem::path cache_folder_;
  Cache cache_;
  NamedWeights weights_;
  std::vector<std::string> optional_inputs_;
  std::map<size_t, size_t> state_;
  Ports ports_;
  Ports ports_within_profiles_;

  LongLock refit_lock_;
  RunGate gate_;
  mutable ForkSafeMutex mutex_;  ///< For the next two, of which runs read the atomic summaries.
  std::shared_ptr<Compilation> compilation_;
  std::set<size_t> missing_weights_;
  std::atomic<const Compilation*> current_ = nullptr;
  std::atomic<bool> lacks_weights_ = false;
};

}  // namespace quench
