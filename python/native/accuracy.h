#pragma once

#include <nanobind/nanobind.h>
#include <quench/quench.h>

namespace quench::python {

/// Samples, calibration and checking. The classes Model and Engine must be bound already.
void bind_accuracy(nanobind::module_& module, nanobind::class_<BuildOptions>& options);

}  // namespace quench::python
