#include "import/ops/indexing.h"

#include <algorithm>

#include "base/error.h"
#include "import/formulas.h"
#include "import/indices.h"
#include "import/operators.h"
#include "import/slice_assignment.h"

namespace quench::importer {
namespace {

Value gather_node(const OnnxNode& node) {
  const Value x = node.input(0);
  const int axis = node.axis(x->rank(), 0);
  const auto [positions, is_valid] = checked_positions(node.flow(), node.input(1), x->shape[axis]);
  return zero_unless(is_valid, take(x, axis, positions), axis);
}

/// The indices of GatherElements or ScatterElements.
Positions element_positions(const OnnxNode& node, int axis) {
  const Value x = node.input(0);
  const Value indices = node.input_of_rank(1, x->rank());
  for (int other = 0; other < x->rank(); ++other) {
    if (other == axis) continue;
    node.graph().require_at_least(x->shape[other], indices->shape[other],
                                  "the data must be as large as the indices on the other axes");
  }
  return checked_positions(node.flow(), indices, x->shape[axis]);
}

Value gather_elements(const OnnxNode& node) {
  const int axis = node.axis(node.input(0)->rank(), 0);
  const auto [positions, is_valid] = element_positions(node, axis);
  return zero_unless(is_valid, take_along(node.input(0), axis, positions));
}

/// Which elements of the data an operator reads or writes, as ir::gather and ir::scatter take it.
struct Places {
  Shape shape;
  Index index;
  std::vector<Value> positions;
  Shape extents;
  int first_axis = 0;        ///< Of the data, among those that the positions are on.
  Value is_valid = nullptr;  ///< As in Positions.
};

/// The last axis of `indices` holds coordinates, for the axes of `x` that follow the batch axes.
Places places_of_tuples(ControlFlow& flow, Value x, Value indices, int64_t batch_axes) {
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
                .extents = part_of(x->shape, batch, rest),
                .first_axis = batch};
  const Index own = variables_over(places.shape);
  places.index =
      joined({part_of(own, 0, batch), variables_over(places.extents, static_cast<int>(own.size())),
              part_of(own, last)});
  const Shape aligned = joined({tuples, Shape(x->rank() - rest, 1)});
  for (int i = 0; i < rest - batch; ++i) {
    const auto [coordinates, is_valid] =
        checked_positions(flow, pick(indices, last, i), places.extents[i]);
    places.positions.push_back(reshape(coordinates, aligned));
    if (is_valid == nullptr) continue;
    const Value own = reshape(is_valid, aligned);
    places.is_valid = places.is_valid == nullptr ? own : both(places.is_valid, own);
  }
  return places;
}

Value gather_nd(const OnnxNode& node) {
  const Places places =
      places_of_tuples(node.flow(), node.input(0), node.input(1, 1), node.integer("batch_dims", 0));
  return zero_unless(places.is_valid, gather(node.input(0), places.shape, places.index,
                                             places.positions, places.extents));
}

Places places_along(const Positions& positions, int axis, const Expr& extent) {
  const Shape& shape = positions.value->shape;
  Index index = variables_over(shape);
  index[axis] = Expr::variable(positions.value->rank(), extent);
  return {shape, index, {positions.value}, {extent}, axis, positions.is_valid};
}

/// An update that is not valid goes before the start of the first indexed axis, and so is dropped.
Value scatter_valid(Places places, Value x, Value updates) {
  places.positions[0] = select(places.is_valid, add(cast(places.positions[0], DType::i64), 1), 0);
  places.extents[0] = places.extents[0] + 1;
  places.index[places.first_axis] = Expr::variable(updates->rank(), places.extents[0]) - 1;
  return scatter(x, updates, places.index, places.positions, places.extents, std::nullopt);
}

Value scatter_to(const Places& places, Value x, Value updates, const std::string& reduction) {
  const auto combined = [&](Value data, Value values, std::optional<ReduceOp> combine) {
    values = with_shape(values, places.shape, "the updates");
    if (places.is_valid != nullptr) {
      if (!combine) return scatter_valid(places, data, values);
      values = select(places.is_valid, values,
                      scalar(*x->graph, values->dtype, identity_of(*combine, values->dtype)));
    }
    const Value assigned =
        combine ? nullptr : as_slice_assignment(data, values, places.index, places.positions);
    if (assigned != nullptr) return assigned;
    return scatter(data, values, places.index, places.positions, places.extents, combine);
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
  return scatter_to(places_of_tuples(node.flow(), node.input(0), node.input(1, 1), 0),
                    node.input(0), node.input(2), reduction_of(node));
}

Value tensor_scatter(const OnnxNode& node) {
  const Value cache = node.input(0, 2);
  const int rank = cache->rank();
  const int axis = node.axis(rank, -2);
  const Expr& length = cache->shape[axis];
  Shape update_shape = cache->shape;
  update_shape[axis] = node.input_of_rank(1, rank)->shape[axis];
  const Value update = with_shape(node.input(1), update_shape, "the update");
  const Expr room = length - update_shape[axis];
  node.graph().require_at_least(room, 0, "the update must fit in the cache");
  const bool is_circular = node.choice("mode", {"linear", "circular"}) == "circular";

  Positions places = {along(count_up(node.graph(), update_shape[axis]), axis, rank)};
  if (node.has_input(2)) {
    const Value starts = along(node.input(2), 0, rank);
    places.value = add(places.value, cast(starts, DType::i64));
    if (is_circular) {
      const Value turns = apply(ScalarOp::rem, {places.value, size_value(node.graph(), length)});
      places.value = wrap_negative(turns, length);
    } else {
      places.is_valid = checked_between(node.flow(), starts, 0, room, "write index").is_valid;
    }
  }
  return put_along(cache, axis, places, update);
}

Value reverse_sequence(const OnnxNode& node) {
  const Value x = node.input(0, 2);
  const int axis = resolve_axis(node.integer("time_axis", 0), 2);
  const auto [lengths, is_valid] = checked_between(
      node.flow(), along(node.input(1), resolve_axis(node.integer("batch_axis", 1), 2), x->rank()),
      0, x->shape[axis], "length");
  const Value time = along(count_up(node.graph(), x->shape[axis], lengths->dtype), axis, x->rank());
  const Value mirrored = sub(sub(lengths, 1), time);
  const Value sources = broadcast_to(select(less(mirrored, 0), time, mirrored), x->shape);
  return zero_unless(is_valid, take_along(x, axis, sources));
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

Value true_positions(ControlFlow& flow, Value x) {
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
  Expectation expected = Expectation::up_to(x->size());
  expected.counts_data = true;
  const Expr count = flow.measure(sum(ones, {0}, false), expected);
  // Each position goes to the place that the count up to it gives, and the others to place 0.
  const Value places = mul(scan(ReduceOp::sum, ones, 0), ones);
  const Value found =
      scatter_to(places_along({places}, 0, count + 1), full(graph, DType::i64, {count + 1}, 0.0),
                 count_up(graph, x->size()), "none");
  return slice(found, 0, 1, count);
}

Value put_along(Value x, int axis, Positions positions, Value updates) {
  positions.value = broadcast_to(positions.value, updates->shape);
  return scatter_to(places_along(positions, axis, x->shape[axis]), x, updates, "none");
}

Value put(Value vector, const Positions& positions, Value updates) {
  Places places = places_along(positions, 0, vector->size());
  places.index.resize(1);
  return scatter_to(places, vector, updates, "none");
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
