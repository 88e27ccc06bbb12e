#pragma once

#include <quench/quench.h>

#include "engine/build/pipeline.h"

namespace quench {

/// Adds to a profile what one part costs, its branches and its arena. That part has just run, and
/// its steps are the report's last, from `first_step` on.
void add_step_details(const Variant& variant, size_t part, std::span<const int64_t> symbols,
                      size_t first_step, Report& report);

}  // namespace quench
