// Layers that combine or rank the elements along some axes.

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "tensorrt/layers/writer.h"

namespace quench::tensorrt {
namespace {

Results reduce_layer(LayerWriter& layer) {
  const std::string_view op =
      by_member(layer.settings().operation, "ReduceOperation",
                {"ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean"});
  const Dims axes = layer.masked_axes();
  if (axes.empty()) return layer.input(0);
  return layer.node(op, {layer.input(0), layer.list(axes)},
                    {attribute("keepdims", layer.settings().keeps_axes ? 1 : 0)});
}

Results softmax_layer(LayerWriter& layer) {
  return layer.node("Softmax", {layer.input(0)}, {attribute("axis", layer.only_masked_axis())});
}

Results cumulative_layer(LayerWriter& layer) {
  const LayerSettings& settings = layer.settings();
  return layer.node(by_member(settings.operation, "CumulativeOperation", {"CumSum"}),
                    {layer.input(0), layer.input(1)},
                    {attribute("exclusive", settings.exclusive ? 1 : 0),
                     attribute("reverse", settings.reverse ? 1 : 0)});
}

Results normalization_layer(LayerWriter& layer) {
  layer.require_equal_ranks();
  const DType type = layer.common_type();
  const onnx::Attribute epsilon = real_attribute("epsilon", layer.settings().epsilon);
  if (const int64_t groups = layer.settings().groups; groups != 1) {
    const auto flat = [&](int i) {
      return layer.reshape(layer.input_as(i, type), layer.list(Dims{-1}));
    };
    return layer.node("GroupNormalization", {layer.input_as(0, type), flat(1), flat(2)},
                      {attribute("num_groups", groups), epsilon});
  }
  const Dims axes = layer.masked_axes();
  if (axes.empty()) fail("its axes are 0, but must have a bit for each: 1 << axis");

  // LayerNormalization takes the last axes, so the chosen ones go there and back.
  const int64_t rank = layer.rank(0);
  Dims order;
  for (int64_t axis = 0; axis < rank; ++axis) {
    if (std::ranges::count(axes, axis) == 0) order.push_back(axis);
  }
  const int64_t first = std::ssize(order);
  order.insert(order.end(), axes.begin(), axes.end());
  Dims back(rank);
  for (int64_t axis = 0; axis < rank; ++axis) back[order[axis]] = axis;
  std::vector<Name> inputs;
  for (const int i : {0, 1, 2}) inputs.push_back(layer.transpose(layer.input_as(i, type), order));
  return layer.transpose(
      layer.node("LayerNormalization", inputs, {attribute("axis", first), epsilon}), back);
}

/// Gives the values and their positions.
std::vector<Name> top(LayerWriter& layer, const Name& x, const Name& count, int64_t axis,
                      bool largest) {
  return layer.node("TopK", {x, count},
                    {attribute("axis", axis), attribute("largest", largest ? 1 : 0)}, 2);
}

Results topk_layer(LayerWriter& layer) {
  const LayerSettings& settings = layer.settings();
  const bool largest = checked_member(settings.operation, 2, "TopKOperation") == 0;
  const Name count = layer.list(layer.integers_or(1, {*settings.count}));
  const std::vector<Name> found =
      top(layer, layer.input(0), count, layer.only_masked_axis(), largest);
  return {found[0], layer.cast(found[1], *settings.to_type)};
}

/// Scores [batch, boxes, classes], with all but the best `limit` of each item at -infinity.
Name best_scores(LayerWriter& layer, const Name& scores, int64_t limit) {
  const Dims shape = layer.shape(1);
  if (shape[1] >= 0 && shape[2] >= 0 && shape[1] * shape[2] <= limit) return scores;
  const Name flat = layer.node("Flatten", {scores});
  const Name count = layer.node("Min", {layer.sizes(flat, 1, 2), layer.list(Dims{limit})});
  const std::vector<Name> best = top(layer, flat, count, 1, true);
  const Name lowest = layer.number(-std::numeric_limits<double>::infinity(), DType::f32);
  const Name none = layer.node("Expand", {lowest, layer.sizes(flat, 0, 2)});
  const Name kept = layer.node("ScatterElements", {none, best[1], best[0]}, {attribute("axis", 1)});
  return layer.reshape(kept, layer.sizes(scores, 0, 3));
}

Name column(LayerWriter& layer, const Name& rows, int64_t position) {
  return layer.node("Gather", {rows, layer.list(Dims{position})}, {attribute("axis", 1)});
}

/// The rows of batch, class and box that ONNX's operator keeps, for scores [batch, classes, boxes].
Name suppress(LayerWriter& layer, Name boxes, Name scores) {
  const auto threshold = [&](int i) {
    return layer.has_input(i) ? layer.input_as(i, DType::f32) : layer.number(0.0, DType::f32);
  };
  const Name classes = layer.sizes(scores, 1, 2);
  const bool is_per_class = layer.rank(0) == 4;
  if (is_per_class) {
    // Each class becomes an item of the batch.
    const Name count = layer.sizes(scores, 2, 3);
    boxes = layer.reshape(layer.transpose(boxes, {0, 2, 1, 3}),
                          layer.join({layer.list(Dims{-1}), count, layer.list(Dims{4})}));
    scores = layer.reshape(scores, layer.join({layer.list(Dims{-1, 1}), count}));
  }
  const int64_t centred = checked_member(*layer.settings().mode, 2, "BoundingBoxFormat");
  Name rows = layer.node("NonMaxSuppression",
                         {boxes, scores, layer.input_as(2, DType::i64), threshold(3), threshold(4)},
                         {attribute("center_point_box", centred)});
  if (!is_per_class) return rows;
  const Name item = column(layer, rows, 0);
  return layer.node("Concat",
                    {layer.node("Div", {item, classes}), layer.node("Mod", {item, classes}),
                     column(layer, rows, 2)},
                    {attribute("axis", 1)});
}

Results nms_layer(LayerWriter& layer) {
  if (layer.rank(1) != 3) fail("its scores need the axes batch, box and class");
  const Name given = best_scores(layer, layer.input_as(1, DType::f32), *layer.settings().count);
  const Name scores = layer.transpose(given, {0, 2, 1});
  Name rows = suppress(layer, layer.input_as(0, DType::f32), scores);

  // By item, and within that by falling score. The sorts are stable.
  const Name count = layer.sizes(rows, 0, 1);
  const auto sort_by = [&](const Name& keys, bool falling) {
    rows =
        layer.node("Gather", {rows, top(layer, layer.reshape(keys, count), count, 0, falling)[1]});
  };
  sort_by(layer.node("GatherND", {scores, rows}), true);
  sort_by(column(layer, rows, 0), false);
  return {layer.cast(rows, *layer.settings().to_type),
          layer.cast(layer.reshape(count, layer.list(Dims())), DType::i32)};
}

}  // namespace

std::vector<LayerKind> reducing_layers() {
  using enum LayerType;
  return {
      {cumulative, "Cumulative", cumulative_layer, 2, 2, Batch::explicit_only},
      {nms, "NMS", nms_layer, 3, 5, Batch::explicit_only, 2},
      {normalization, "Normalization", normalization_layer, 3, 3, Batch::explicit_only},
      {reduce, "Reduce", reduce_layer},
      {softmax, "Softmax", softmax_layer},
      {topk, "TopK", topk_layer, 1, 2, Batch::any, 2},
  };
}

}  // namespace quench::tensorrt
