#pragma once

#include <quench/quench.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorrt/engine.h"
#include "tensorrt/plugins/resources.h"

namespace quench::tensorrt {

/// What an IOutputAllocator is told, once an output's shape is known.
struct OutputRequest {
  std::string_view tensor;
  void* memory = nullptr;  ///< The tensor's address, if it has one.
  size_t bytes = 0;        ///< Never 0.
  size_t alignment = memory_alignment;
  Stream stream = nullptr;
  Dims shape;
};

/// TensorRT's IExecutionContext. Tensors are numbered as in the engine. It is used by one thread at
/// a time, and its callbacks may call it. Callers set everything before every run, so setting what
/// has not changed costs little.
class ExecutionContext {
 public:
  using Allocator = std::function<void*(const OutputRequest& request)>;
  using Profiler = std::function<void(std::string_view layer, double milliseconds)>;

  explicit ExecutionContext(CudaEngine engine);
  const CudaEngine& engine() const { return engine_; }

  int64_t profile() const { return profile_; }
  /// Shapes that the new profile does not allow must be set again.
  void set_profile(int64_t profile);

  void set_input_shape(size_t input, const Dims& shape);
  /// Of an engine with an implicit batch, which starts at 1. Other engines ignore it.
  void set_batch_size(int64_t size);
  /// Release 8's way to give a shape input, which otherwise lies at its address in host memory.
  void set_shape_values(size_t input, Dims values);
  /// Of a shape input or a shape output.
  Dims shape_values(size_t tensor);
  bool has_all_shapes() const;
  bool has_all_shape_values() const;
  /// Gives the inputs that are still to be set. If there are none, checks them against each other,
  /// and writes those shape outputs that have an address and do not depend on data.
  std::vector<std::string> infer_shapes();

  /// Has -1 where a size depends on data, or on an input that is not yet set.
  Dims shape(size_t tensor);
  /// Whether `shape` needs no inference, which may take long enough to compile kernels.
  bool knows_shape(size_t tensor) const;
  /// In bytes, at the present input shapes. -1 if it is not known.
  int64_t max_output_size(size_t output);

  void* address(size_t tensor) const { return addresses_.at(tensor); }
  /// Quench and TensorRT may disagree on which small inputs are shape inputs, so any of those may
  /// be in host or in device memory.
  void set_address(size_t tensor, void* memory);
  /// An address for each tensor, or as in release 8 a set of them for each profile.
  void set_bindings(std::span<void* const> bindings);
  /// An empty one removes it.
  void set_output_allocator(size_t output, Allocator allocator);

  /// Lends memory for intermediate values. A run that needs more uses the context's own.
  void set_device_memory(void* memory, std::optional<size_t> bytes);
  size_t update_device_memory_size_for_shapes();

  /// An index that is out of range is logged, and does not fail the run. The event is recorded once
  /// the inputs may be overwritten. If there is none, `input_consumed` is.
  void enqueue(Stream stream, void* event = nullptr) { run(stream, false, event); }
  /// Follows the caller's work on the legacy default stream, and waits.
  void execute() { run(nullptr, true, nullptr); }
  /// The times of the latest run.
  void report_to_profiler() const;

  Profiler profiler;  ///< With one, a run times its layers one by one, and waits.
  bool enqueue_emits_profile = true;
  bool debug_sync = false;
  void* input_consumed = nullptr;  ///< A CUDA event of the caller's.

 private:
  std::optional<Dims> implied_shape(size_t input) const;
  bool has_values(size_t input) const;
  Dims values_of(size_t input) const;
  std::vector<std::string> missing_inputs() const;
  void infer_output_shapes();
  void write_shape_outputs() const;
  void* allocate(size_t tensor, const Dims& shape, Stream stream) const;
  void launch(Stream stream);
  void run(Stream stream, bool wait, void* event);

  CudaEngine engine_;
  std::shared_ptr<PluginResources> plugin_resources_;
  Context context_;
  int64_t profile_ = 0;

  std::vector<std::optional<Dims>> input_shapes_;
  std::vector<size_t> shape_inputs_;
  std::vector<size_t> shape_outputs_;
  std::map<size_t, Dims> given_values_;
  std::optional<std::vector<Dims>> output_shapes_;  ///< Absent if stale.
  std::map<size_t, Dims> inferred_from_;            ///< The shape inputs' values that gave those.

  std::vector<void*> addresses_;
  std::vector<bool> may_be_anywhere_;  ///< By tensor.
  std::vector<bool> is_on_device_;     ///< By input; known only for those.
  std::map<size_t, Allocator> allocators_;
  bool depends_on_data_ = false;
  std::optional<size_t> memory_needed_;  ///< As last told to the caller.
  std::vector<std::pair<std::string, double>> layer_times_;
};

}  // namespace quench::tensorrt
