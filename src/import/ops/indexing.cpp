#include "import/ops/indexing.h"

#include "base/error.h"
#include "import/formulas.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

/// Indices that are known while building are checked. Others are clamped when the model runs.
Value positions_in(Value indices, const Expr& size) {
  constexpr int64_t most_checked = 64;
  const bool is_short = indices->size().is_constant() && indices->size().constant() <= most_checked;
  std::optional<Shape> known =
      is_short && is_integer(indices->dtype) ? known_sizes(indices) : std::nullopt;
  for (const Expr& index : known.value_or(Shape{})) {
    indices->graph->require_at_least(size, max(index + 1, -index),
                                     "an axis must be long enough for its indices");
  }
  return wrap_negative(indices, size);
}

Value gather_node(const OnnxNode& node) {
  const Value x = node.input(0);
  const int axis = node.axis(x->rank(), 0);
  return take(x, axis, positions_in(node.input(1), x->shape[axis]));
}

/// The indices of GatherElements or ScatterElements.
Value element_positions(const OnnxNode& node, int axis) {
  const Value x = node.input(0);
  const Value indices = node.input_of_rank(1, x->rank());
  for (int other = 0; other < x->rank(); ++other) {
    if (other == axis) continue;
    node.graph().require_at_least(x->shape[other], indices->shape[other],
                                  "the data must be as large as the indices on the other axes");
  }
  return positions_in(indices, x->shape[axis]);
}

Value gather_elements(const OnnxNode& node) {
  const int axis = node.axis(node.input(0)->rank(), 0);
  return take_along(node.input(0), axis, element_positions(node, axis));
}

/// Which elements of the data an operator reads or writes, as ir::gather and ir::scatter take it.
struct Places {
  Shape shape;
  Index index;
  std::vector<Value> positions;
  Shape extents;
};

/// The last axis of `indices` holds coordinates, for the axes of `x` that follow the batch axes.
Places places_of_tuples(Value x, Value indices, int64_t batch_axes) {
  const int last = indices->rank() - 1;
  const Expr& depth = indices->shape[last];
  if (!depth.is_constant() || batch_axes < 0 || batch_axes > last ||
      batch_axes + depth.constant() > x->rank()) {
    fail("indices of the shape {} do not fit data of the shape {}", to_string(indices->shape),
         to_string(x->shape));
  }
  const int batch = static_cast<int>(batch_axes);
  const int rest = batch + static_cast<int>(depth.constant());
  const Shape tuples = part_of(indices->shape, 0, last);
  for (int axis = 0; axis < batch; ++axis) {
    x->graph->require_equal(x->shape[axis], tuples[axis],
                            "the batch sizes of the data and the indices must be equal");
  }
  Places places{.shape = joined({tuples, part_of(x->shape, rest)}),
                .extents = part_of(x->shape, batch, rest)};
  const Index own = variables_over(places.shape);
  places.index =
      joined({part_of(own, 0, batch), variables_over(places.extents, static_cast<int>(own.size())),
              part_of(own, last)});
  for (int i = 0; i < rest - batch; ++i) {
    const Value coordinates = positions_in(pick(indices, last, i), places.extents[i]);
    places.positions.push_back(reshape(coordinates, joined({tuples, Shape(x->rank() - rest, 1)})));
  }
  return places;
}

Value gather_nd(const OnnxNode& node) {
  const auto [shape, index, positions, extents] =
      places_of_tuples(node.input(0), node.input(1, 1), node.integer("batch_dims", 0));
  return gather(node.input(0), shape, index, positions, extents);
}

Places places_along(Value positions, int axis, const Expr& extent) {
  Index index = variables_over(positions->shape);
  index[axis] = Expr::variable(positions->rank(), extent);
  return {positions->shape, index, {positions}, {extent}};
}

Value scatter_to(const Places& places, Value x, Value updates, const std::string& reduction) {
  const auto combined = [&](Value data, Value values, std::optional<ReduceOp> combine) {
    return scatter(data, with_shape(values, places.shape, "the updates"), places.index,
                   places.positions, places.extents, combine);
  };
  if (reduction == "none") return combined(x, updates, std::nullopt);
  if (reduction == "add") return combined(x, updates, ReduceOp::sum);
  if (reduction == "mul") return combined(x, updates, ReduceOp::product);
  if (reduction == "max") return combined(x, updates, ReduceOp::max);
  if (reduction == "min") return combined(x, updates, ReduceOp::min);
  const Value total = combined(as_float(widen(x)), as_float(widen(updates)), ReduceOp::sum);
  const auto ones = [&](Value like) { return full(*x->graph, total->dtype, like->shape, 1.0); };
  const Value mean = div(total, combined(ones(x), ones(updates), ReduceOp::sum));
  return cast(is_float(x->dtype) ? mean : floor(mean), x->dtype);
}

std::string reduction_of(const OnnxNode& node) {
  return node.choice("reduction", {"none", "add", "mul", "max", "min", "mean"});
}

Value scatter_elements(const OnnxNode& node) {
  const Value x = node.input(0);
  const int axis = node.axis(x->rank(), 0);
  return scatter_to(places_along(element_positions(node, axis), axis, x->shape[axis]), x,
                    node.input(2), reduction_of(node));
}

Value scatter_nd(const OnnxNode& node) {
  return scatter_to(places_of_tuples(node.input(0), node.input(1, 1), 0), node.input(0),
                    node.input(2), reduction_of(node));
}

/// Each place of the cache looks up its own update, if it has one, which fuses as a scatter cannot.
Value tensor_scatter(const OnnxNode& node) {
  const Value cache = node.input(0, 2);
  const int rank = cache->rank();
  const int axis = node.axis(rank, -2);
  Shape update_shape = cache->shape;
  update_shape[axis] = node.input_of_rank(1, rank)->shape[axis];
  const Value update = with_shape(node.input(1), update_shape, "the update");
  Value step = along(count_up(node.graph(), cache->shape[axis]), axis, rank);
  if (node.has_input(2)) step = sub(step, along(node.input(2), 0, rank));
  if (node.choice("mode", {"linear", "circular"}) == "circular") {
    const Value length = size_value(node.graph(), cache->shape[axis]);
    step = wrap_negative(apply(ScalarOp::rem, {step, length}), cache->shape[axis]);
  }
  const Value is_updated =
      both(less_equal(0, step), less(step, size_value(node.graph(), update_shape[axis])));
  return select(is_updated, take_along(update, axis, broadcast_to(step, cache->shape)), cache);
}

Value reverse_sequence(const OnnxNode& node) {
  const Value x = node.input(0, 2);
  const int axis = resolve_axis(node.integer("time_axis", 0), 2);
  const Value lengths =
      along(node.input(1), resolve_axis(node.integer("batch_axis", 1), 2), x->rank());
  const Value time = along(count_up(node.graph(), x->shape[axis], lengths->dtype), axis, x->rank());
  const Value mirrored = sub(sub(lengths, 1), time);
  return take_along(x, axis, broadcast_to(select(less(mirrored, 0), time, mirrored), x->shape));
}

Value non_zero(const OnnxNode& node) {
  const Value x = node.input(0);
  // Older exporters spell a range as the positions of a tensor of ones.
  const std::optional<Scalar> uniform = known_uniform(x);
  const Value positions = uniform && to_double(*uniform) != 0 ? count_up(node.graph(), x->size())
                                                              : true_positions(node.flow(), x);
  if (x->rank() == 0) return full(node.graph(), DType::i64, {0, positions->size()}, int64_t{0});
  std::vector<Value> rows;
  for (const Expr& coordinate : variables_over(x->shape)) {
    rows.push_back(
        take(reshape(iota(node.graph(), x->shape, coordinate), {x->size()}), 0, positions));
  }
  return stack(rows, 0);
}

Value compress(const OnnxNode& node) {
  const Value x =
      node.has("axis") ? node.input(0) : reshape(node.input(0), {node.input(0)->size()});
  const int axis = node.axis(x->rank(), 0);
  const Value condition = node.input_of_rank(1, 1);
  const Value within = slice(condition, 0, 0, min(condition->size(), x->shape[axis]));
  return take(x, axis, true_positions(node.flow(), within));
}

}  // namespace

Value true_positions(Flow& flow, Value x) {
  Graph& graph = flow.graph;
  const Value is_set = reshape(cast(x, DType::boolean), {x->size()});
  if (const std::optional<Tensor> known = known_tensor(is_set)) {
    Dims positions;
    for (int64_t i = 0, count = known->size(); i < count; ++i) {
      if (to_integer(known->get(i)) != 0) positions.push_back(i);
    }
    return constant(graph, Tensor::of_integers({std::ssize(positions)}, positions));
  }
  const Value ones = cast(is_set, DType::i32);
  const Expr count = flow.measure(sum(ones, {0}, false), Expectation::up_to(x->size()));
  // Each position goes to the place that the count up to it gives, and the others to place 0.
  const Value places = mul(scan(ReduceOp::sum, ones, 0), ones);
  const Value found =
      scatter_to(places_along(places, 0, count + 1), full(graph, DType::i64, {count + 1}, 0.0),
                 count_up(graph, x->size()), "none");
  return slice(found, 0, 1, count);
}

Operators indexing_operators() {
  return {
      {"Compress", compress, Types::moved},
      {"Gather", gather_node, Types::moved},
      {"GatherElements", gather_elements},
      {"GatherND", gather_nd},
      {"NonZero", non_zero},
      {"ReverseSequence", reverse_sequence},
      {"Scatter", scatter_elements},
      {"ScatterElements", scatter_elements},
      {"ScatterND", scatter_nd},
      {"TensorScatter", tensor_scatter, Types::moved},
  };
}

}  // namespace quench::importer
