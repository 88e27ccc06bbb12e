#pragma once

#include <nanobind/nanobind.h>
#include <quench/quench.h>

namespace quench::python {

/// Adds what only quenchrt.tensorrt needs: editable models, timing caches, callbacks and contexts.
void bind_for_tensorrt(nanobind::module_& module, nanobind::class_<BuildOptions>& options);

}  // namespace quench::python
