#pragma once

#include <nanobind/nanobind.h>

namespace quench::python {

/// Adds BoundSequence.
void bind_sequence(nanobind::module_& module);

}  // namespace quench::python
