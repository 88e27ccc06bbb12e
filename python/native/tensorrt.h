#pragma once

#include <nanobind/nanobind.h>
#include <quench/quench.h>

#include <optional>

#include "base/log.h"

namespace quench::tensorrt {
class PluginFields;
}

/// Bindings of src/tensorrt, for the package quenchrt.tensorrt. Enumerations cross as integers.
namespace quench::python {

/// Networks, their layers and the parser.
void bind_tensorrt_network(nanobind::module_& module);
/// The plugin registry.
void bind_tensorrt_plugins(nanobind::module_& module);
void bind_tensorrt_python_plugins(nanobind::module_& module);
/// Configs and the build.
void bind_tensorrt_builder(nanobind::module_& module);
/// Engines, execution contexts and the inspector.
void bind_tensorrt_runtime(nanobind::module_& module);
/// The refitter, weights' names and stripped plans.
void bind_tensorrt_refitter(nanobind::module_& module);

/// Calls `logger(severity, message)`. Any thread may call, copy or drop the result.
Log::Sink to_log_sink(nanobind::callable logger);
/// Options that log there, and heed Ctrl-C. `allocator` is None, or a GpuAllocatorAdapter of
/// quenchrt.tensorrt._callbacks. Call it with the GIL.
LoadOptions tensorrt_options(nanobind::callable logger, nanobind::handle allocator);

/// Each field is its name, bytes, type and length.
tensorrt::PluginFields fields_from_python(nanobind::handle given);

/// Min, opt and max, or an empty list.
nanobind::list corners_of(const std::optional<ShapeRange>& range);

}  // namespace quench::python
