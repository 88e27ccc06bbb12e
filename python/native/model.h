#pragma once

#include <nanobind/nanobind.h>

namespace quench::python {

/// Adds Model and `build_model`.
void bind_model(nanobind::module_& module);

}  // namespace quench::python
