#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <quench/quench.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace quench::python {

using InputArray = nanobind::ndarray<nanobind::ro, nanobind::c_contig>;

/// Throws Error unless the array is on the engine's GPU or, for a run from the host, on the host.
void check_location(const InputArray& array, const TensorInfo& input, const Engine& engine,
                    bool on_host);
/// Throws Error if the host has no room for outputs of that many bytes.
void check_host_memory(size_t bytes);

/// One run, in two halves, so that the caller's own framework can allocate the outputs between
/// them. Call its methods with the GIL held; they release it while they work.
class PendingCall {
 public:
  /// With a stream, the arrays are on the engine's GPU; without, on the host. Their element types
  /// have been checked.
  PendingCall(const Engine& engine, std::vector<InputArray> inputs,
              std::optional<uintptr_t> stream);

  /// Absent if only the run can tell them.
  const std::optional<std::vector<Dims>>& output_shapes() const { return output_shapes_; }

  /// An OutputAllocator that gives addresses.
  using Allocate = std::function<uintptr_t(size_t output, const Dims& shape)>;

  // Any of these ends the call.
  void run(const std::vector<uintptr_t>& outputs);
  void run_allocating(const Allocate& allocate);
  std::string profile(const Allocate& allocate);  ///< The report, as JSON.

 private:
  Context take_context();
  /// Throws Error if the host has no room for the outputs up to this one.
  void count_output(size_t output, const Dims& shape);
  OutputAllocator to_allocator(const Allocate& allocate);
  template <typename Outputs>
  void submit(const Outputs& outputs);

  Engine engine_;
  std::vector<InputArray> inputs_;
  std::vector<const void*> pointers_;
  std::optional<Stream> stream_;
  std::optional<Context> context_;
  std::optional<std::vector<Dims>> output_shapes_;
  size_t output_bytes_ = 0;
};

}  // namespace quench::python
