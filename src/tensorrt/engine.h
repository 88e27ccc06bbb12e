#pragma once

#include <quench/quench.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/log.h"
#include "tensorrt/conventions.h"
#include "tensorrt/metadata.h"
#include "tensorrt/weight_names.h"

namespace quench::tensorrt {

/// Of the memory that callers are asked for.
inline constexpr size_t memory_alignment = 256;

/// An input or output. Its shape has -1 only where a size varies within the profiles.
struct IoTensor : TensorInfo {
  bool is_input = false;
  /// For each profile. Absent where that does not list this tensor.
  std::vector<std::optional<ShapeRange>> ranges;
  bool is_shape_output = false;

  /// Whether it lies in host memory.
  bool is_shape_tensor() const { return is_shape_input || is_shape_output; }
};

/// TensorRT's ICudaEngine. Tensors are numbered inputs first. Copies share it, and so may threads.
class CudaEngine {
 public:
  CudaEngine(Engine compiled, Log log);
  /// Refuses a plan whose inputs or outputs have types that TensorRT lacks.
  static CudaEngine deserialize(std::span<const std::byte> plan, const LoadOptions& options);

  const Engine& compiled() const;
  const Log& log() const;
  const PlanMetadata& metadata() const;
  const RefitTable& refit_table() const;
  bool was_refitted() const;
  void note_refit() const;

  const std::vector<IoTensor>& tensors() const;
  size_t input_count() const;
  /// A shape as the caller knows it, which leaves out an implicit batch. All others here have that.
  Dims without_batch(Dims shape) const;
  /// Of the weights on the device.
  size_t weight_bytes() const;
  size_t index_of(std::string_view name) const;
  const IoTensor& tensor(int64_t index) const;
  const IoTensor& input(int64_t index) const;  ///< Refuses an output.

  // In release 8 each profile has a binding for each tensor, with an index and a name.
  const std::vector<std::string>& binding_names() const;
  size_t tensor_of_binding(int64_t binding) const;
  size_t tensor_of_binding(std::string_view binding) const;

  /// A plan that was built with no profile counts as having one, which allows any shape.
  int64_t profile_count() const;
  void check_profile(int64_t profile) const;
  /// The profile, as Quench's API takes it.
  std::optional<size_t> tuned_profile(int64_t profile) const;
  /// Where the profile does not list the input, all three are the shape that was tuned for.
  ShapeRange profile_shapes(int64_t input, int64_t profile) const;
  /// Of a shape input, if the profile gave them.
  std::optional<ShapeRange> profile_values(const std::string& input, int64_t profile) const;
  /// Each input's `opt` shape.
  std::vector<Dims> typical_shapes(int64_t profile) const;

  bool allows(int64_t input, int64_t profile, const Dims& shape) const;
  /// Refuses a shape that the profile does not allow. `spell` writes the message's shapes.
  void check_shape(int64_t input, int64_t profile, const Dims& shape,
                   std::string (*spell)(const Dims&) = tuple_text) const;

  /// Enough for a context's intermediate values within the profile.
  size_t device_memory_size(int64_t profile) const;
  Context create_context(int64_t profile) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// "x" in profile 0, and "x [profile 1]" in the next.
std::string name_in_profile(const std::string& name, int64_t profile);

}  // namespace quench::tensorrt
