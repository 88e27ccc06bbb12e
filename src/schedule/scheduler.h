#pragma once

#include "base/target.h"
#include "ir/graph.h"
#include "passes/requested_precision.h"
#include "schedule/schedule.h"

namespace quench {

/// Decides what is stored and fuses the rest into regions. Any valid graph will do, but one that
/// has been through the passes gives fewer and faster kernels.
Schedule make_schedule(const Graph& graph, const Target& target, const Precisions& precision);

}  // namespace quench
