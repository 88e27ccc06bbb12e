#pragma once

#include <vector>

#include "onnx/model.h"

namespace quench::importer {

/// The nodes that the graph's outputs depend on, each after those that it reads, and otherwise in
/// the file's order. Tools that edit models often leave them unsorted. Throws Error on a cycle.
std::vector<const onnx::Node*> needed_nodes(const onnx::Graph& graph);

}  // namespace quench::importer
