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

namespace quench {

/// A model with its variants on one device: one for each profile, or a default one if there is no
/// profile, and a generic one that is built when some shapes first fit no other. Thread-safe.
class CompiledModel {
 public:
  /// Building and loading differ only in how much the plan has learned.
  CompiledModel(Plan plan, std::shared_ptr<Device> device, const LoadOptions& options,
                PipelineHooks hooks = {});

  /// Ends the dependence on the model's files. Not thread-safe.
  void own_weights() { onnx::own_weights(model_); }
  Plan plan() const { return {model_, settings_, cache_.entries()}; }

  const onnx::Model& source() const { return model_; }
  const Settings& settings() const { return settings_; }
  const Ports& ports() const { return ports_; }
  const Ports& ports_within_profiles() const { return ports_within_profiles_; }
  const std::vector<Variant>& tuned_variants() const { return variants_; }
  RandomSequence& random_sequence() { return random_sequence_; }
  WiderEngines& wider_engines() { return wider_engines_; }
  const Log& log() const { return log_; }
  Device& device() const { return *device_; }
  const std::shared_ptr<Device>& shared_device() const { return device_; }

  /// See Engine::complete_shapes.
  std::vector<Dims> complete_shapes(const Shapes& given) const;

  /// The best variant for these input shapes; sets its `symbols`. Throws Error if the model does
  /// not allow them.
  const Variant& select(const std::vector<Dims>& shapes, std::optional<size_t> preferred,
                        std::vector<int64_t>& symbols);
  /// The same, with the variant that assumes nothing.
  const Variant& select_generic(const std::vector<Dims>& shapes, std::vector<int64_t>& symbols);

 private:
  Pipeline pipeline() { return {model_, settings_, *device_, cache_, hooks_}; }
  void compile_profiles(const Monitor::Progress& progress);
  void import_generic_signature();
  void describe();
  const Variant& generic_variant(const std::vector<Dims>& shapes);
  void bind_or_fail(const Signature& signature, const std::vector<Dims>& shapes,
                    std::vector<int64_t>& symbols) const;

  onnx::Model model_;
  Settings settings_;
  PipelineHooks hooks_;
  Log log_;
  std::filesystem::path dump_folder_;
  RandomSequence random_sequence_;
  WiderEngines wider_engines_;
  std::shared_ptr<Device> device_;
  Cache cache_;
  std::vector<Variant> variants_;
  Ports ports_;
  Ports ports_within_profiles_;

  /// Absent if the model can be imported only within its profiles; `generic_obstacle_` says why.
  std::optional<Signature> generic_signature_;
  std::string generic_obstacle_;
  LongLock generic_lock_;  ///< Held while it is built.
  std::unique_ptr<const Variant> generic_owner_;
  std::atomic<const Variant*> generic_ = nullptr;
};

}  // namespace quench
