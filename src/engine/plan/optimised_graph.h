#pragma once

#include <quench/quench.h>

#include <memory>
#include <optional>
#include <string>

#include "ir/recipes.h"
#include "onnx/model.h"
#include "passes/pipeline.h"

/// A graph as the passes left it, kept in the plan so that a load can skip them. Its weights are
/// kept as their recipes, with all that the build assumed of them.
namespace quench {

/// Covers the release, the device and the variant's profile. The plan's settings cover the rest.
Digest optimised_graph_key(std::string_view device, const Target& target, const Profile& profile);

/// What is checked of the imported graph that an optimised one stands for.
struct Fingerprint {
  std::string nodes;  ///< A digest that leaves out the elements of weights.
  std::string ports;  ///< One of the symbols, inputs and outputs, which the passes keep.

  static Fingerprint of(const Graph& imported);
  bool operator==(const Fingerprint&) const = default;
};

/// Gives nothing if it would make the plan of that model much larger.
std::optional<Bytes> pack_optimised_graph(const Graph& graph, const Fingerprint& imported,
                                          const ir::Recipes& recipes, const onnx::Model& model);

struct UnpackedGraph {
  Graph graph;
  Fingerprint imported;
};

/// Computes the constants from the model's weights, and adds to `recipes`. Throws Error if the
/// bytes are malformed.
std::unique_ptr<UnpackedGraph> unpack_optimised_graph(const Bytes& packed, ir::Recipes& recipes,
                                                      const onnx::Model& model,
                                                      const Evaluator& evaluate);

}  // namespace quench
