#pragma once

#include <quench/quench.h>

namespace quench {

/// The engine, or one like it with as few regions as were found to need it in a higher precision,
/// whose error on the fitted samples is within its tolerance. Throws Error if there is none.
Engine bring_within_tolerance(const Engine& engine, std::vector<Sample> samples,
                              const LoadOptions& options);

}  // namespace quench
