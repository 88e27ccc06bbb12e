#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>

#include "base/error.h"
#include "base/fork.h"
#include "conversions.h"
#include "signals.h"
#include "tensorrt.h"
#include "tensorrt/context.h"
#include "tensorrt/inspector.h"

namespace quench::python {
namespace {

using tensorrt::CudaEngine;
using tensorrt::ExecutionContext;
using tensorrt::InformationFormat;
using tensorrt::Inspector;

// Engines

CudaEngine deserialize_engine(const Buffer& plan, nb::callable logger, bool trusts_code,
                              nb::handle allocator) {
  LoadOptions options = tensorrt_options(std::move(logger), allocator);
  if (trusts_code) options.ignore_code = false;
  return without_gil([&] { return CudaEngine::deserialize(bytes_of(plan), options); });
}

nb::list describe_io_tensors(const CudaEngine& engine) {
  return list_of(engine.tensors(), [&](const tensorrt::IoTensor& tensor) {
    return nb::make_tuple(to_text(tensor.name), tensor.is_input,
                          tensorrt::to_data_type(tensor.dtype), engine.without_batch(tensor.shape),
                          tensor.is_shape_tensor());
  });
}

void bind_cuda_engine(nb::module_& module) {
  using Self = const CudaEngine&;
  nb::class_<CudaEngine>(module, "CudaEngine")
      .def_static("deserialize", deserialize_engine, nb::arg(), nb::arg(), nb::arg(),
                  nb::arg().none())
      .def("name", [](Self self) { return to_text(self.metadata().name); })
      .def("verbosity", [](Self self) { return static_cast<int>(self.metadata().verbosity); })
      .def("tensors", describe_io_tensors)
      .def("max_batch_size", [](Self self) { return self.metadata().max_batch_size; })
      .def("weight_bytes", &CudaEngine::weight_bytes, WithoutGil())
      .def("tensor_name", [](Self self, int64_t index) { return to_text(self.tensor(index).name); })
      .def("index_of", &CudaEngine::index_of)
      .def("binding_names", [](Self self) { return list_of(self.binding_names(), to_text); })
      .def("tensor_of_binding",
           nb::overload_cast<int64_t>(&CudaEngine::tensor_of_binding, nb::const_))
      .def("tensor_of_binding",
           nb::overload_cast<std::string_view>(&CudaEngine::tensor_of_binding, nb::const_))
      .def("profile_count", &CudaEngine::profile_count)
      .def("profile_shapes",
           [](Self self, int64_t input, int64_t profile) {
             return corners_of(self.profile_shapes(input, profile));
           })
      .def("profile_values",
           [](Self self, const std::string& input, int64_t profile) {
             return corners_of(self.profile_values(input, profile));
           })
      .def("device_memory_size", &CudaEngine::device_memory_size, WithoutGil())
      .def(
          "inspect", [](Self self) { return Inspector(self, self.metadata().verbosity); },
          WithoutGil());

  nb::class_<Inspector>(module, "Inspector")
      .def("layer_count", &Inspector::layer_count)
      .def("layer_information",
           [](const Inspector& self, int64_t layer, int format) {
             return to_text(self.layer_information(layer, static_cast<InformationFormat>(format)));
           })
      .def("engine_information", [](const Inspector& self, int format) {
        return to_text(self.engine_information(static_cast<InformationFormat>(format)));
      });
}

// Execution contexts

/// Runs release the GIL, so threads that share a context must take turns. A script's race then
/// spoils no more than its own results.
class LockedContext {
 public:
  explicit LockedContext(const CudaEngine& engine) : context_(engine) {}

  /// Call it with the GIL.
  template <typename Work>
  auto use(const Work& work) {
    std::unique_lock turn(mutex_, std::try_to_lock);
    if (!turn && generation_ != process_generation()) {
      fail("another thread was using this context when the process forked. Create a new context");
    }
    if (!turn) without_gil([&] { turn.lock(); });
    generation_ = process_generation();
    return work(context_);
  }

 private:
  std::recursive_mutex mutex_;                          ///< Callbacks may use the context.
  std::atomic<int> generation_ = process_generation();  ///< Of the process that last had a turn.
  ExecutionContext context_;
};

/// For work that may be long: other threads run meanwhile, and Ctrl-C stops it.
template <typename Work>
auto at_length(const Work& work) {
  const nb::gil_scoped_release released;
  if constexpr (std::is_void_v<decltype(work())>) {
    heeding_signals(work);
  } else {
    decltype(work()) result = {};
    heeding_signals([&] { result = work(); });
    return result;
  }
}

/// Binds `work(context, arguments...)` as a method that takes its turn.
template <typename... Arguments, typename Work>
auto in_turn(Work work) {
  return [work](LockedContext& self, Arguments... arguments) {
    return self.use(
        [&](ExecutionContext& context) { return std::invoke(work, context, arguments...); });
  };
}

template <typename... Arguments, typename Work>
auto in_long_turn(Work work) {
  return in_turn<Arguments...>([work](ExecutionContext& context, Arguments... arguments) {
    return at_length([&] { return std::invoke(work, context, arguments...); });
  });
}

// These borrow a quenchrt.tensorrt._callbacks.ContextCallbacks. The Python context owns it, where
// the garbage collector sees it, since allocators and profilers often refer to their context.

void set_python_allocator(ExecutionContext& context, size_t output, nb::handle callbacks) {
  if (callbacks.is_none()) return context.set_output_allocator(output, nullptr);
  context.set_output_allocator(output, [callbacks](const tensorrt::OutputRequest& request) {
    const nb::gil_scoped_acquire held;
    const auto& [tensor, memory, bytes, alignment, stream, shape] = request;
    const nb::object address = callbacks.attr("allocate")(
        to_text(tensor), to_address(memory), bytes, alignment, to_address(stream), shape);
    return to_pointer(nb::cast<uintptr_t>(address));
  });
}

void set_python_profiler(ExecutionContext& context, nb::handle callbacks) {
  context.profiler = nullptr;
  if (callbacks.is_none()) return;
  context.profiler = [callbacks](std::string_view layer, double milliseconds) {
    const nb::gil_scoped_acquire held;
    callbacks.attr("report_layer_time")(to_text(layer), milliseconds);
  };
}

using Addresses = std::vector<uintptr_t>;

void set_python_bindings(ExecutionContext& context, const Addresses& addresses) {
  std::vector<void*> bindings(addresses.size());
  std::ranges::transform(addresses, bindings.begin(), to_pointer);
  context.set_bindings(bindings);
}

void bind_execution_context(nb::module_& module) {
  using Self = ExecutionContext&;
  using Shape = const Dims&;
  nb::class_<LockedContext>(module, "ExecutionContext")
      .def(nb::init<const CudaEngine&>())
      .def("profile", in_turn(&ExecutionContext::profile))
      .def("set_profile", in_turn<int64_t>(&ExecutionContext::set_profile))
      .def("set_input_shape", in_turn<size_t, Shape>(&ExecutionContext::set_input_shape))
      .def("set_batch_size", in_turn<int64_t>(&ExecutionContext::set_batch_size))
      .def("set_shape_values", in_turn<size_t, Shape>(&ExecutionContext::set_shape_values))
      .def("shape_values", in_long_turn<size_t>(&ExecutionContext::shape_values))
      .def("has_all_shapes", in_turn(&ExecutionContext::has_all_shapes))
      .def("has_all_shape_values", in_turn(&ExecutionContext::has_all_shape_values))
      .def("infer_shapes", in_turn([](Self self) {
             return list_of(at_length([&] { return self.infer_shapes(); }), to_text);
           }))
      .def("shape", in_turn<size_t>([](Self self, size_t tensor) {
             const auto shape = [&] { return self.shape(tensor); };
             return self.engine().without_batch(self.knows_shape(tensor) ? shape()
                                                                         : at_length(shape));
           }))
      .def("max_output_size", in_long_turn<size_t>(&ExecutionContext::max_output_size))
      .def("address", in_turn<size_t>([](Self self, size_t tensor) {
             return to_address(self.address(tensor));
           }))
      .def("set_address",
           in_turn<size_t, uintptr_t>([](Self self, size_t tensor, uintptr_t memory) {
             self.set_address(tensor, to_pointer(memory));
           }))
      .def("set_output_allocator", in_turn<size_t, nb::handle>(set_python_allocator), nb::arg(),
           nb::arg().none())
      .def("set_profiler", in_turn<nb::handle>(set_python_profiler), nb::arg().none())
      .def("set_switches", in_turn<bool, bool>([](Self self, bool emits_profile, bool debug_sync) {
             self.enqueue_emits_profile = emits_profile;
             self.debug_sync = debug_sync;
           }))
      .def("set_device_memory",
           in_long_turn<uintptr_t, std::optional<size_t>>(
               [](Self self, uintptr_t memory, std::optional<size_t> bytes) {
                 self.set_device_memory(to_pointer(memory), bytes);
               }),
           nb::arg(), nb::arg().none())
      .def("update_device_memory_size_for_shapes",
           in_long_turn(&ExecutionContext::update_device_memory_size_for_shapes))
      .def("enqueue", in_long_turn<uintptr_t>(
                          [](Self self, uintptr_t stream) { self.enqueue(to_pointer(stream)); }))
      .def("enqueue_bindings",
           in_long_turn<const Addresses&, uintptr_t, uintptr_t>(
               [](Self self, const Addresses& bindings, uintptr_t stream, uintptr_t event) {
                 set_python_bindings(self, bindings);
                 self.enqueue(to_pointer(stream), to_pointer(event));
               }))
      .def("input_consumed", in_turn([](Self self) { return to_address(self.input_consumed); }))
      .def("set_input_consumed", in_turn<uintptr_t>([](Self self, uintptr_t event) {
             self.input_consumed = to_pointer(event);
           }))
      .def("execute_bindings",
           in_long_turn<const Addresses&>([](Self self, const Addresses& bindings) {
             set_python_bindings(self, bindings);
             self.execute();
           }))
      .def("report_to_profiler", in_turn(&ExecutionContext::report_to_profiler));
}

/// Any thread may call, copy or drop the result and the memory that it gives.
GpuAllocator to_gpu_allocator(nb::handle adapter) {
  const std::shared_ptr<PyObject> shared(adapter.inc_ref().ptr(), [](PyObject* dying) {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire held;
    nb::handle(dying).dec_ref();
  });
  return [shared](size_t bytes, Stream stream) -> std::shared_ptr<void> {
    const nb::gil_scoped_acquire held;
    const auto address = nb::cast<uintptr_t>(
        nb::handle(shared.get())
            .attr("allocate")(bytes, tensorrt::memory_alignment, to_address(stream)));
    if (address == 0) return nullptr;
    return {to_pointer(address), [shared](void* unused) {
              if (!nb::is_alive()) return;
              const nb::gil_scoped_acquire held_again;
              const nb::error_scope pending;  // An engine may be freed while an exception unwinds.
              try {
                nb::handle(shared.get()).attr("deallocate")(to_address(unused));
              } catch (nb::python_error& error) {
                error.discard_as_unraisable(shared.get());
              }
            }};
  };
}

}  // namespace

Log::Sink to_log_sink(nb::callable logger) {
  const std::shared_ptr<nb::callable> shared(new nb::callable(std::move(logger)),
                                             [](nb::callable* dying) {
                                               const nb::gil_scoped_acquire held;
                                               delete dying;
                                             });
  return [shared](Severity severity, std::string_view message) {
    const nb::gil_scoped_acquire held;
    // TensorRT's severities start with one more, INTERNAL_ERROR.
    (*shared)(static_cast<int>(severity) + 1, to_text(message));
  };
}

LoadOptions tensorrt_options(nb::callable logger, nb::handle allocator) {
  const Log::Sink sink = to_log_sink(std::move(logger));
  LoadOptions options = without_gil([&] { return tensorrt::library_options(sink); });
  options.progress = [](std::string_view /*phase*/, int /*done*/, int /*total*/) {
    check_signals();
  };
  if (!allocator.is_none()) options.gpu_allocator = to_gpu_allocator(allocator);
  return options;
}

nb::list corners_of(const std::optional<ShapeRange>& range) {
  return range ? nb::list(nb::make_tuple(range->min, range->opt, range->max)) : nb::list();
}

void bind_tensorrt_runtime(nb::module_& module) {
  bind_cuda_engine(module);
  bind_execution_context(module);
  module.def("strides_of", tensorrt::strides_of);
  module.def("platform_has_tf32", tensorrt::platform_has_tf32);
  module.def("tensorrt_version", tensorrt::version);
  module.def("tensorrt_introduction", tensorrt::introduction);
}

}  // namespace quench::python
