#pragma once

#include <quench/quench.h>

#include "runtime/device.h"

namespace quench {

/// See Engine::trace.
std::vector<TracedRun> trace_runs(const Engine& engine, Device& device, const Feeds& feeds,
                                  const TraceOptions& options);

}  // namespace quench
