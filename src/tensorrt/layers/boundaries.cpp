// The layers at the edge of a loop or a conditional. to_onnx.cpp writes the node between them.

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "tensorrt/layers/writer.h"

namespace quench::tensorrt {
namespace {

Results iterator_layer(LayerWriter& layer) {
  const ConstructId loop = *layer.layer().construct;
  const int64_t axis = layer.axis(*layer.settings().axis, layer.rank(0));
  const Name length =
      layer.reshape(layer.sizes(layer.input(0), axis, axis + 1), layer.list(Dims()));
  const Name last = layer.node("Sub", {length, layer.number(int64_t{1}, DType::i64)});
  Name position = trip_name(loop);
  // A condition is also computed for the trip after the last.
  if (trip_limit_of(layer.network(), loop, TripLimit::condition)) {
    position = layer.node("Min", {position, last});
  }
  if (layer.settings().reverse) position = layer.node("Sub", {last, position});
  return layer.node("Gather", {layer.input(0), position}, {attribute("axis", axis)});
}

Results loop_output_layer(LayerWriter& layer) {
  const Network& network = layer.network();
  const auto kind =
      static_cast<LoopOutput>(checked_member(layer.settings().operation, 3, "LoopOutput"));
  if (kind == LoopOutput::last_value) {
    const std::optional<LayerId> source = network.tensors()[*layer.layer().input(0)].producer;
    if (!source || network.layers()[*source].type != LayerType::recurrence ||
        network.layers()[*source].construct != layer.layer().construct) {
      fail("LAST_VALUE needs the output of one of the loop's recurrences");
    }
    return after_loop(layer.input(0));
  }
  Name stack = after_loop(layer.output_key());
  const Name first_axis = layer.list(Dims{0});
  if (kind == LoopOutput::reverse) {
    const Name back = layer.list(Dims{-1});
    const Name front = layer.list(Dims{std::numeric_limits<int64_t>::min()});
    stack = layer.node("Slice", {stack, back, front, first_axis, back});
  }
  if (layer.has_input(1)) {
    const Name missing =
        layer.node("Sub", {layer.list(layer.integers_of(1)), layer.sizes(stack, 0, 1)});
    stack = layer.node("Pad", {stack, layer.join({layer.list(Dims{0}), missing}), "", first_axis});
  }
  const int64_t rank = layer.rank(0) + 1;
  return layer.move_axis(stack, rank, 0, layer.axis(*layer.settings().axis, rank));
}

Results conditional_input_layer(LayerWriter& layer) { return layer.input(0); }

}  // namespace

bool is_boundary(LayerType type) {
  const std::vector<LayerKind> kinds = boundary_layers();
  return std::ranges::count(kinds, type, &LayerKind::type) > 0;
}

bool gives_last_value(const Layer& loop_output) {
  return loop_output.settings->operation == static_cast<int64_t>(LoopOutput::last_value);
}

std::optional<TensorId> trip_limit_of(const Network& network, ConstructId loop, TripLimit kind) {
  std::optional<TensorId> limit;
  for (const LayerId id : network.constructs()[loop].boundary) {
    const Layer& layer = network.layers()[id];
    if (layer.type != LayerType::trip_limit) continue;
    if (checked_member(layer.settings->operation, 2, "TripLimit") != static_cast<int64_t>(kind))
      continue;
    if (limit) fail("loop \"{}\" has two trip limits of one kind", network.constructs()[loop].name);
    limit = layer.input(0);
  }
  return limit;
}

Name construct_stem(ConstructId id) { return fmt::format("(Construct* {})", id); }

std::vector<LayerKind> boundary_layers() {
  using enum LayerType;
  constexpr Batch batch = Batch::explicit_only;
  return {
      {condition, "Condition", nullptr, 1, 1, batch, 0},
      {conditional_input, "ConditionalInput", conditional_input_layer, 1, 1, batch},
      {conditional_output, "ConditionalOutput", nullptr, 2, 2, batch},
      {iterator, "Iterator", iterator_layer, 1, 1, batch},
      {loop_output, "LoopOutput", loop_output_layer, 1, 2, batch},
      {recurrence, "Recurrence", nullptr, 1, 2, batch},
      {trip_limit, "TripLimit", nullptr, 1, 1, batch, 0},
  };
}

}  // namespace quench::tensorrt
