#pragma once

#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <type_traits>

#include "cuda/codegen/kernel.h"
#include "cuda/driver/driver.h"

namespace quench::cuda {

/// Tells whether a context's owner has destroyed it, after which its handle dangles. It watches an
/// allocation, which goes with the context and whose id the driver never gives out again.
class Lifeline {
 public:
  explicit Lifeline(CUcontext context);
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  ~Lifeline();

  /// Calls `clean_up` within the context, unless that is gone.
  void if_alive(const std::function<void()>& clean_up) const;

 private:
  CUcontext context_;
  CUdeviceptr memory_ = 0;
  std::optional<unsigned long long> id_;
};

/// As the public GpuAllocator.
using Allocator = std::function<std::shared_ptr<void>(size_t bytes, void* stream)>;

/// A CUDA context, which Quench never destroys, and the facts about its GPU.
struct Context {
  CUcontext handle = nullptr;
  std::shared_ptr<const Lifeline> lifeline;
  int ordinal = 0;
  std::string name;
  Gpu gpu;
  size_t memory_bytes = 0;
  size_t l2_bytes = 0;
  bool maps_memory = false;    ///< Whether addresses can be reserved first and backed later.
  bool is_integrated = false;  ///< Whether its memory is the host's, as on a Jetson.
  Allocator allocator;         ///< The caller's, if it has one.

  /// Whether a run finds weights of that size gone from the L2 cache. Activations need room too,
  /// and the halves of a large GPU's cache repeat each other.
  bool evicts_weights(size_t bytes) const { return bytes > l2_bytes / 2; }
};

/// Why there is no GPU that Quench supports, or nothing if there is one.
std::optional<std::string> gpu_problem();

/// The facts about that GPU, or else the one that `bind_context` would take. Starts no context.
Context describe_gpu(std::optional<int> ordinal);

/// The current context if there is one (on that GPU, if one is named), else the primary context.
Context bind_context(std::optional<int> ordinal);

/// Makes a context current on this thread for a while. All else in this folder expects one.
///
/// It also lets the thread allocate while a graph is being captured, here or on another thread:
/// by default that would break the capture.
class ContextScope {
 public:
  explicit ContextScope(const Context& context);
  /// For destructors, which may run while the process ends.
  ContextScope(CUcontext context, std::nothrow_t /*unused*/);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

  bool entered() const { return result_ == CUDA_SUCCESS; }

 private:
  CUresult result_;
  CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// A handle of the driver or a library, such as Owned<CUstream>.
template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// The last copy calls `destroy(handle)` within the context, from any thread.
template <typename Handle, typename Destroy>
Owned<Handle> own(const Context& context, Handle handle, Destroy destroy) {
  return {handle, [lifeline = context.lifeline, destroy](Handle dying) {
            lifeline->if_alive([&] { destroy(dying); });
          }};
}

/// Not ordered with the default stream.
Owned<CUstream> make_stream(const Context& context);
Owned<CUevent> make_event(const Context& context, unsigned flags);
void wait_for(CUstream stream);
bool captures(CUstream stream);

}  // namespace quench::cuda
