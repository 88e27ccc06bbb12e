#pragma once

#include <memory>
#include <optional>

#include "ir/recipes.h"
#include "onnx/model.h"
#include "passes/pipeline.h"

/// A graph as the passes left it, kept in the plan so that a load can skip them. Its weights are
/// kept as their recipes, with all that the build assumed of them.
namespace quench {

/// Covers the imported graph, the release and the device. The plan's settings cover the rest.
Digest optimised_graph_key(const Graph& imported, std::string_view device, const Target& target);

/// Gives nothing if it would make the plan of that model much larger.
std::optional<Bytes> pack_optimised_graph(const Graph& graph, const ir::Recipes& recipes,
                                          const onnx::Model& model);

/// Computes the constants from the model's weights, and adds to `recipes`. Throws Error if the
/// bytes are malformed, or are not of a graph with the ports of the imported one.
std::unique_ptr<Graph> unpack_optimised_graph(const Bytes& packed, const Graph& imported,
                                              ir::Recipes& recipes, const onnx::Model& model,
                                              const Evaluator& evaluate);

}  // namespace quench
