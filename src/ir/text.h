#pragma once

#include <string>

#include "ir/graph.h"

namespace quench {

/// One line for each live node, with its origin.
std::string to_string(const Graph& graph);
std::string to_string(Value value);  ///< That node's line.
std::string type_text(Value value);  ///< "f32[s0,3,224]"

}  // namespace quench
