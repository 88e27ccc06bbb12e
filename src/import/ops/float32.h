#pragma once

#include "ir/graph.h"

namespace quench::importer {

/// What the current node adds from here on stays in float32, whatever the engine's precision.
inline void keep_float32(Graph& graph) {
  Origin origin = *graph.origin;
  origin.needs_float32 = true;
  graph.origin = std::make_shared<const Origin>(std::move(origin));
}

}  // namespace quench::importer
