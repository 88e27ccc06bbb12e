#pragma once

#include <span>
#include <vector>

#include "tensorrt/plugins/plugin.h"

/// Plugins as ONNX nodes. A parsed node stays as it is, and its plugin is created from its
/// attributes whenever it is imported. A plugin layer becomes a node that holds the plugin's
/// serialized state.
namespace quench::tensorrt {

inline constexpr std::string_view saved_plugin_operator = "TensorRTPlugin";

/// The attributes of such a node. Without `ranges` it has only types and shapes, and cannot run.
/// `shapes` are the inputs', and then the values of any shape inputs. `ranges` are the inputs', and
/// then the outputs'.
Attributes saved_plugin_attributes(Plugin& plugin, std::span<const DType> types,
                                   std::span<const Dims> shapes,
                                   const std::vector<ShapeRange>* ranges);

/// Both kinds of node, for the importer.
const onnx::CustomOperators& plugin_operators();

}  // namespace quench::tensorrt
