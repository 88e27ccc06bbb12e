// TensorRT's NMS plugins. Their results have fixed shapes, and never visit the host.

#include <cmath>

#include "base/error.h"
#include "import/formulas.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

struct Detections {
  Value boxes;   ///< [batch, n, 1 or classes, 4]
  Value scores;  ///< [batch, n, classes]
};

Detections detections_of(const OnnxNode& node) {
  Value scores = widen(node.input(1, 3));
  if (scores->rank() == 4) {
    const Shape shape = joined({part_of(scores->shape, 0, 3), {1}});
    scores = pick(with_shape(scores, shape, "the scores"), 3, 0);
  }
  if (scores->rank() != 3) fail("the scores must be [batch, boxes, classes]");
  Value boxes = widen(node.input(0, 3));
  if (!is_float(boxes->dtype) || !is_float(scores->dtype)) fail("the inputs must be floats");
  if (boxes->rank() == 3) boxes = unsqueeze(boxes, 2);
  const Shape shape = joined({part_of(scores->shape, 0, 2), {boxes->shape[2], 4}});
  return {with_shape(boxes, shape, "the boxes"), scores};
}

int64_t positive_integer(const OnnxNode& node, std::string_view name) {
  const int64_t value = node.integer(name);
  if (value < 1 || value > INT32_MAX) fail("{} must be positive, but it is {}", name, value);
  return value;
}

float overlap_threshold(const OnnxNode& node, std::string_view name) {
  const double value = node.real(name);
  if (!std::isfinite(value) || value < 0) fail("{} may not be {}", name, value);
  return static_cast<float>(value);
}

/// The scores, with -infinity for those that do not pass or are the background's.
Value candidate_scores(Value scores, Value passes, int64_t background) {
  if (background >= 0) {
    passes = both(passes, inverted(equal(count_up(*scores->graph, scores->shape[2]), background)));
  }
  return select(passes, scores, -infinity);
}

/// x[batch, n, ..] at positions[batch, k], with `fill` where a position is -1.
Value at_positions(Value x, Value positions, double fill) {
  Shape one_before(x->rank());
  one_before[1] = 1;
  const Shape rest = part_of(x->shape, 2);
  const Value places =
      reshape(add(positions, 1), joined({positions->shape, Shape(rest.size(), 1)}));
  return take_along(pad(x, one_before, Shape(x->rank()), fill), 1,
                    broadcast_to(places, joined({positions->shape, rest})));
}

/// The box of each pair of a box and a class: [batch, n x classes, 4].
Value box_of_each_score(Value boxes, Value scores) {
  return merge_axes(broadcast_to(boxes, joined({scores->shape, {4}})), 1, 3);
}

Value count_of(Value is_found) { return sum(cast(is_found, DType::i32), {1}, true); }

/// The first or second two numbers of each box, twice over.
Value pair_of(Value boxes, int pair) {
  Index index = variables_over(boxes->shape);
  index.back() = mod(index.back(), 2) + 2 * pair;
  return reindex(boxes, boxes->shape, index);
}

Value with_low_corner_first(Value boxes) {
  const Value first = pair_of(boxes, 0);
  const Value second = pair_of(boxes, 1);
  return select(less(count_up(*boxes->graph, 4), 2), minimum(first, second),
                maximum(first, second));
}

/// As corners. With anchors, the given boxes are relative to them.
Value decoded_boxes(const OnnxNode& node, Value boxes) {
  Value anchors = nullptr;
  if (node.has_input(2)) {
    const Value given = cast(node.input_of_rank(2, 3), boxes->dtype);
    const Value each = with_shape(given, {given->shape[0], boxes->shape[1], 4}, "the anchors");
    anchors = broadcast_to(unsqueeze(each, 2), boxes->shape);
  }
  const int64_t coding = node.integer("box_coding", 0);
  if (coding != 0 && coding != 1) fail("box_coding must be 0 or 1, but it is {}", coding);
  if (coding == 0) {
    return anchors == nullptr ? boxes
                              : add(with_low_corner_first(boxes), with_low_corner_first(anchors));
  }
  Value centre = pair_of(boxes, 0);
  Value size = pair_of(boxes, 1);
  if (anchors != nullptr) {
    centre = add(mul(centre, pair_of(anchors, 1)), pair_of(anchors, 0));
    size = mul(exp(size), pair_of(anchors, 1));
  }
  const Value halves = constant(node.graph(), Tensor::of_floats({4}, {-0.5, -0.5, 0.5, 0.5}));
  return add(centre, mul(size, cast(halves, size->dtype)));
}

Outputs efficient_nms(const OnnxNode& node) {
  constexpr int64_t most_candidates = 5000;
  const auto [given, scores] = detections_of(node);
  const Value boxes = box_of_each_score(decoded_boxes(node, given), scores);
  const bool are_logits = node.flag("score_activation");
  double least = node.real("score_threshold");
  if (are_logits) least = least > 0 ? std::log(least / (1 - least)) : -infinity;
  Value candidates =
      candidate_scores(scores, less_equal(least, scores), node.integer("background_class", -1));
  if (node.flag("class_agnostic")) candidates = unsqueeze(merge_axes(candidates, 1, 3), 2);

  const float threshold = overlap_threshold(node, "iou_threshold");
  if (threshold == 0) fail("iou_threshold may not be 0");
  // Here an overlap that equals the threshold suppresses.
  const op::Nms rule = {most_candidates, std::nextafter(threshold, 0.0F)};
  const Value kept = nms(candidates, split_axis(boxes, 1, part_of(candidates->shape, 1)), rule,
                         positive_integer(node, "max_output_boxes"));

  const Value is_found = less_equal(0, kept);
  const Value best = at_positions(merge_axes(scores, 1, 3), kept, are_logits ? -infinity : 0);
  const Value classes = size_value(node.graph(), scores->shape[2]);
  const DType dtype = node.input(0)->dtype;
  return {count_of(is_found), cast(at_positions(boxes, kept, 0), dtype),
          cast(are_logits ? sigmoid(best) : best, dtype),
          cast(apply(ScalarOp::rem, {maximum(kept, 0), classes}), DType::i32)};
}

/// Each class is suppressed by itself, and then the best of all are taken.
Outputs batched_nms_dynamic(const OnnxNode& node) {
  Graph& graph = node.graph();
  const auto [given, scores] = detections_of(node);
  const Expr& batch = scores->shape[0];
  const Expr& count = scores->shape[1];
  const Expr& classes = scores->shape[2];
  graph.require_equal(classes, positive_integer(node, "numClasses"),
                      "the scores must have numClasses classes");
  graph.require_equal(
      given->shape[2], node.flag("shareLocation", true) ? Expr(1) : classes,
      "there must be one box for all classes with shareLocation, else one for each");
  const auto by_class = [&](Value x) { return merge_axes(move_axis(x, 2, 1), 0, 2); };
  const Value boxes = by_class(broadcast_to(given, {batch, count, classes, 4}));
  const Value candidates = candidate_scores(scores, less(node.real("scoreThreshold"), scores),
                                            node.integer("backgroundLabelId", -1));

  const float margin = node.flag("isNormalized", true) ? 0 : 1;
  const op::Nms rule = {positive_integer(node, "topK"), overlap_threshold(node, "iouThreshold"),
                        margin, node.flag("caffeSemantics", true) ? margin : 0};
  const int64_t wanted = positive_integer(node, "keepTopK");
  const Value kept = nms(unsqueeze(by_class(candidates), 2), unsqueeze(boxes, 2), rule, wanted);

  const auto by_image = [&](Value x) { return reshape(x, {batch, classes * wanted}); };
  const Value ranked = by_image(at_positions(by_class(scores), kept, -infinity));
  const Value order = argsort(ranked, 1, true, wanted);
  const Value box = take_along(by_image(kept), 1, order);
  const Value label = div(order, wanted);
  const Value is_found = less_equal(0, box);
  const Value position = select(is_found, add(mul(box, size_value(graph, classes)), label), -1);
  const Value corners = at_positions(box_of_each_score(given, scores), position, 0);
  const DType dtype = node.input(0)->dtype;
  return {count_of(is_found),
          cast(node.flag("clipBoxes", true) ? clamp(corners, 0, 1) : corners, dtype),
          cast(select(is_found, take_along(ranked, 1, order), 0), dtype),
          cast(select(is_found, label, -1), dtype)};
}

Outputs batched_nms(const OnnxNode& node) {
  Outputs outputs = batched_nms_dynamic(node);
  outputs[0] = pick(outputs[0].tensor, 1, 0);
  return outputs;
}

}  // namespace

Operators detection_operators() {
  return {
      {"BatchedNMSDynamic_TRT", batched_nms_dynamic, Types::as_given, any_domain},
      {"BatchedNMS_TRT", batched_nms, Types::as_given, any_domain},
      {"EfficientNMS_TRT", efficient_nms, Types::as_given, any_domain},
  };
}

}  // namespace quench::importer
