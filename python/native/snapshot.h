#pragma once

#include <nanobind/nanobind.h>

namespace quench::python {

void bind_snapshot(nanobind::module_& module);

}  // namespace quench::python
