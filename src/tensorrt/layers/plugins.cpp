// Layers that a plugin computes.

#include "tensorrt/layers/writer.h"
#include "tensorrt/plugins/nodes.h"

namespace quench::tensorrt {
namespace {

Results plugin_layer(LayerWriter& layer) {
  if (!layer.settings().plugin) fail("it has no plugin");
  Plugin& plugin = *layer.settings().plugin;
  std::vector<Name> inputs;
  std::vector<DType> types;
  std::vector<Dims> shapes;
  const int64_t first_shape_input = layer.input_count() - *layer.settings().count;
  for (int i = 0; i < layer.input_count(); ++i) {
    inputs.push_back(layer.input(i));
    if (i < first_shape_input) {
      types.push_back(layer.dtype(i));
      shapes.push_back(layer.shape(i));
      continue;
    }
    Dims& values = shapes.emplace_back();
    for (const Integer& value : layer.integers_of(i)) values.push_back(value.known.value_or(-1));
  }
  const int outputs = static_cast<int>(layer.layer().outputs.size());
  if (const std::optional<Attributes> attributes = plugin.standard_attributes()) {
    return Results(layer.node(plugin.key().name, inputs, *attributes, outputs));
  }
  // Before the build has given the ranges, only types are wanted.
  const std::optional<std::vector<ShapeRange>>& ranges = layer.settings().plugin_ranges;
  const bool is_saved = ranges && layer.purpose() == Purpose::build;
  return Results(layer.node(
      saved_plugin_operator, inputs,
      saved_plugin_attributes(plugin, types, shapes, is_saved ? &*ranges : nullptr), outputs));
}

}  // namespace

std::vector<LayerKind> plugin_layers() {
  return {
      {LayerType::plugin_v2, "PluginV2", plugin_layer, 0, any_number},
      {LayerType::plugin_v3, "PluginV3", plugin_layer, 0, any_number},
  };
}

}  // namespace quench::tensorrt
