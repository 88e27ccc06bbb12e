#include "tensorrt/layers/kinds.h"

#include <map>

#include "base/error.h"
#include "tensorrt/deduction.h"
#include "tensorrt/layers/writer.h"

namespace quench::tensorrt {
namespace {

std::map<LayerType, LayerKind> all_kinds() {
  std::map<LayerType, LayerKind> table;
  for (const auto family : {attention_layers, boundary_layers, indexing_layers, plugin_layers,
                            pointwise_layers, reducing_layers, shaping_layers, window_layers}) {
    for (const LayerKind& row : family()) table.emplace(row.type, row);
  }
  return table;
}

}  // namespace

const LayerKind& layer_kind(LayerType type) {
  static const std::map<LayerType, LayerKind> table = all_kinds();
  const auto found = table.find(type);
  if (found == table.end()) fail("a layer of type {} cannot be added", static_cast<int>(type));
  return found->second;
}

onnx::Graph lower_layer(const Network& network, Deduction& deduction, LayerId id, Purpose purpose) {
  const Layer& layer = network.layers()[id];
  const auto lower = layer_kind(layer.type).lower;
  if (lower == nullptr) return {};
  try {
    LayerWriter writer(network, deduction, id, purpose);
    return writer.finish(lower(writer));
  } catch (const LayerError&) {
    throw;
  } catch (const Error& error) {
    throw LayerError(fmt::format("layer \"{}\": {}", layer.name, error.what()));
  }
}

}  // namespace quench::tensorrt
