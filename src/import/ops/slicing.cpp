#include <algorithm>
#include <limits>

#include "base/error.h"
#include "import/formulas.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

/// A start or an end of a slice, counted from the front and no less than `low`.
Expr slice_bound(Graph& graph, const Expr& given, const Expr& size, const Expr& low) {
  // Exporters write "to the end" as the greatest 32-bit or 64-bit integer.
  const int64_t beyond =
      size.is_constant() ? size.constant() + 1 : std::numeric_limits<int32_t>::max();
  if (given.is_constant() && given.constant() >= beyond) return size;
  if (given.is_constant() && given.constant() <= -beyond) return low;
  Expr position = given;
  if (!graph.assume_at_least(given, 0)) {
    position = given + (graph.assume_at_least(-1, given) ? size : size * less_than(given, 0));
  }
  return at_least(graph, position, low);
}

bool is_clamped(const Expr& size) {
  bool found = false;
  for_each_atom(size, [&](const Atom& atom) {
    found |= atom.kind == Atom::Kind::min || atom.kind == Atom::Kind::max;
  });
  return found;
}

Value slice_axis(ControlFlow& flow, Value x, int axis, const Expr& start, const Expr& end,
                 int64_t step) {
  constexpr int64_t longest_step = int64_t{1} << 40;
  if (step == 0) fail("a step may not be 0");
  step = std::clamp(step, -longest_step, longest_step);
  Graph& graph = *x->graph;
  const Expr& size = x->shape[axis];
  const Expr last = step > 0 ? size : size - 1;
  Expr first = slice_bound(graph, start, size, 0);
  // A start past the end leaves nothing either way. Clamping it names the size twice, which in a
  // chain of crops would double the formula at each.
  if (step < 0 || !first.is_constant() || !is_clamped(size)) first = at_most(graph, first, last);
  const Expr stop = at_most(graph, slice_bound(graph, end, size, step > 0 ? 0 : -1), last);
  const Expr length = at_least(graph, step > 0 ? stop - first : first - stop, 0);
  const Expr start_position = flow.abbreviate(first);
  return slice(x, axis, start_position, flow.abbreviate(ceil_div(length, std::abs(step))), step);
}

std::vector<int> axes_or_first(const std::optional<Dims>& axes, size_t count, int rank) {
  if (axes) return resolve_axes(*axes, rank);
  return axes_between(0, std::min(static_cast<int>(count), rank));
}

/// A list that was itself sliced by data has a dynamic length. It must then be that of the other
/// lists, or 1 if none of them has a fixed length.
Shape slice_bounds(const OnnxNode& node, std::string_view attribute, int i, int64_t hint) {
  if (!node.has_input(i) || node.input(i)->size().is_constant()) {
    return node.offsets_from(attribute, i, hint);
  }
  int64_t length = 1;
  for (int other = 1; other <= 4; ++other) {
    if (!node.has_input(other) || !node.input(other)->size().is_constant()) continue;
    length = std::min<int64_t>(node.input(other)->size().constant(), node.input(0)->rank());
  }
  const Value list = with_shape(node.input(i), {length}, attribute);
  Shape bounds;
  for (int64_t k = 0; k < length; ++k) {
    bounds.push_back(node.flow().measure(pick(list, 0, k), Expectation::offset(hint)));
  }
  return bounds;
}

Value slice_node(const OnnxNode& node) {
  Value x = node.input(0);
  const Shape starts = slice_bounds(node, "starts", 1, 0);
  const Shape ends = slice_bounds(node, "ends", 2, Expectation().hint);
  const std::vector<int> axes =
      axes_or_first(node.integers_from("axes", 3), starts.size(), x->rank());
  const Dims steps = node.has_input(4) ? node.known_integers(4) : Dims(starts.size(), 1);
  if (starts.size() != axes.size() || ends.size() != axes.size() || steps.size() != axes.size()) {
    fail("starts, ends, axes and steps must be equally long, and no longer than the input's rank");
  }
  for (size_t i = 0; i < axes.size(); ++i)
    x = slice_axis(node.flow(), x, axes[i], starts[i], ends[i], steps[i]);
  return x;
}

Outputs split_node(const OnnxNode& node) {
  const Value x = node.input(0);
  const int axis = node.axis(x->rank(), 0);
  const int count = node.output_count();
  Shape lengths = node.has_input(1) ? node.sizes(1) : to_shape(node.integers("split"));
  if (lengths.empty() && node.opset() < 18) lengths.assign(count, floor_div(x->shape[axis], count));
  if (lengths.empty()) {
    lengths.assign(count, ceil_div(x->shape[axis], count));
    lengths.back() = x->shape[axis] - lengths.front() * (count - 1);
  }
  const std::vector<Value> parts = split(x, axis, lengths);
  return Items(parts.begin(), parts.end());
}

/// Where a padding mode finds the element for a position that may be outside the axis.
Expr position_inside(const std::string& mode, const Expr& position, const Expr& size) {
  if (mode == "edge") return max(min(position, size - 1), 0);
  if (mode == "wrap") return mod(position, size);
  const Expr period = max(size * 2 - 2, 1);
  const Expr phase = mod(position, period);
  return min(phase, period - phase);
}

Value pad_from_inside(Value x, const Shape& before, const Shape& after, const std::string& mode) {
  for (int axis = 0; axis < x->rank(); ++axis) {
    // Cropping comes first, so that what is cropped is not repeated.
    const Expr cut = max(-before[axis], 0);
    const Expr kept = x->shape[axis] - cut - max(-after[axis], 0);
    const Expr added = max(before[axis], 0) + max(after[axis], 0);
    x->graph->require_at_least(kept, min(added, 1), "padding needs an element to repeat");
    Shape shape = x->shape;
    shape[axis] = kept + added;
    Index index = variables_over(shape);
    if (added != 0) index[axis] = position_inside(mode, index[axis] - max(before[axis], 0), kept);
    index[axis] = index[axis] + cut;
    x = reindex(x, shape, index);
  }
  return x;
}

Value pad_node(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape pads = node.offsets_from("pads", 1, 1);
  const std::vector<int> axes = axes_or_first(node.integers_from("axes", 3), x->rank(), x->rank());
  if (pads.size() != 2 * axes.size())
    fail("there must be two pads for each of {} axes, but there are {}", axes.size(), pads.size());
  Shape before(x->rank());
  Shape after(x->rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = pads[i];
    after[axes[i]] = pads[axes.size() + i];
  }
  const std::string mode = node.choice("mode", {"constant", "reflect", "edge", "wrap"});
  if (mode != "constant") return pad_from_inside(x, before, after, mode);
  if (!node.has_input(2) || node.input(2)->size() == 0)
    return pad(x, before, after, node.real("value", 0));
  const Value fill = node.scalar_input(2);
  if (const std::optional<Tensor> known = known_tensor(fill))
    return pad(x, before, after, known->get(0));
  const Value is_inside =
      pad(full(node.graph(), DType::boolean, x->shape, int64_t{1}), before, after);
  return select(is_inside, pad(x, before, after), fill);
}

Value center_crop_pad(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape wanted = node.sizes(1);
  const std::vector<int> axes = axes_or_first(node.integers_from("axes", 2), x->rank(), x->rank());
  if (wanted.size() != axes.size())
    fail("there must be a size for each of {} axes, but there are {}", axes.size(), wanted.size());
  Shape before(x->rank());
  Shape after(x->rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    const Expr growth = wanted[i] - x->shape[axes[i]];
    before[axes[i]] = floor_div(max(growth, 0), 2) - floor_div(max(-growth, 0), 2);
    after[axes[i]] = growth - before[axes[i]];
  }
  return pad(x, before, after);
}

}  // namespace

Operators slicing_operators() {
  return {
      {"CenterCropPad", center_crop_pad},
      {"Pad", pad_node, Types::moved},
      {"Slice", slice_node},
      {"Split", split_node},
  };
}

}  // namespace quench::importer
