#include "import/packed_sequence.h"

#include <algorithm>

#include "base/error.h"
#include "import/formulas.h"
#include "ir/symbols.h"

namespace quench::importer {
namespace {

using Form = PackedSequence::Form;

constexpr int most_axes = 8;
constexpr int64_t typical_size = 8;

/// A size that a run sets may be set again before the tensor is read.
Form form_of(Graph& graph, const Shape& shape) {
  Form form;
  for (const Expr& size : shape) {
    form.push_back(is_set_by_inputs(graph, size) ? std::optional(size) : std::nullopt);
  }
  return form;
}

std::optional<Form> common_form(std::optional<Form> a, const std::optional<Form>& b) {
  if (!a || !b) return a ? a : b;
  if (a->size() != b->size()) {
    fail(
        "the tensors of a sequence that changes at run time must agree in rank, but have {} and {} "
        "axes",
        a->size(), b->size());
  }
  for (size_t axis = 0; axis < a->size(); ++axis) {
    if ((*a)[axis] != (*b)[axis]) (*a)[axis].reset();
  }
  return a;
}

PackedSequence joined_sequences(const std::vector<PackedSequence>& parts) {
  std::vector<Value> elements;
  std::vector<Value> shapes;
  std::vector<Value> starts;
  std::optional<Form> form;
  Expr earlier = 0;
  for (const PackedSequence& part : parts) {
    elements.push_back(part.elements);
    shapes.push_back(part.shapes);
    starts.push_back(add(part.starts, size_value(*part.starts->graph, earlier)));
    earlier = earlier + part.elements->size();
    form = common_form(form, part.form);
  }
  return {concat(elements, 0), concat(shapes, 0), concat(starts, 0), form};
}

/// Where the elements of the tensor at that position begin. It may be the one after the last.
Expr offset_of(ControlFlow& flow, const PackedSequence& sequence, const Expr& position) {
  Expr total = sequence.elements->size();
  if (position == sequence.length()) return total;
  if (position == 0) return 0;
  const Value starts = concat({sequence.starts, sizes(flow.graph, {total}, {1})}, 0);
  Expr offset = flow.measure(pick(starts, 0, position), {.hint = 0});
  flow.graph.require_at_least(total, offset, "a tensor lies within its sequence");
  return offset;
}

PackedSequence front_of(ControlFlow& flow, const PackedSequence& sequence, const Expr& end) {
  return {slice(sequence.elements, 0, 0, offset_of(flow, sequence, end)),
          slice(sequence.shapes, 0, 0, end), slice(sequence.starts, 0, 0, end), sequence.form};
}

PackedSequence back_of(ControlFlow& flow, const PackedSequence& sequence, const Expr& start) {
  const auto rest = [](Value x, const Expr& first) {
    return slice(x, 0, first, max(x->shape[0] - first, 0));
  };
  const Expr offset = offset_of(flow, sequence, start);
  return {rest(sequence.elements, offset), rest(sequence.shapes, start),
          sub(rest(sequence.starts, start), size_value(flow.graph, offset)), sequence.form};
}

/// The size that all the tensors must have on that axis.
Expr common_size(ControlFlow& flow, const PackedSequence& sequence, int axis) {
  if (const std::optional<Expr>& size = sequence.form.value()[axis]) return *size;
  const Value all = pick(sequence.shapes, 1, axis);
  const auto extreme = [&](ReduceOp op) {
    return flow.measure(reduce(op, all, {0}, false), {.hint = typical_size});
  };
  Expr least = extreme(ReduceOp::min);
  flow.graph.require_equal(least, extreme(ReduceOp::max),
                           "joined tensors must have equal sizes on the other axes");
  return least;
}

}  // namespace

PackedSequence pack_layers(Value layers) {
  Graph& graph = *layers->graph;
  const Shape each = part_of(layers->shape, 1);
  if (each.size() > most_axes) {
    fail("the tensors of a sequence that changes at run time may have at most {} axes", most_axes);
  }
  const Value row = sizes(graph, joined({each, Shape(most_axes - each.size(), 1)}), {most_axes});
  const Expr& count = layers->shape[0];
  return {reshape(layers, {layers->size()}), broadcast_to(row, {count, most_axes}),
          iota(graph, {count}, Expr::variable(0, count) * product(each)), form_of(graph, each)};
}

PackedSequence pack(Graph& graph, const Item& sequence) {
  if (sequence.packed) return *sequence.packed;
  std::vector<PackedSequence> parts;
  for (const Item& element : sequence.as_sequence()) {
    parts.push_back(pack_layers(unsqueeze(element.as_tensor(), 0)));
  }
  if (!parts.empty()) return joined_sequences(parts);
  return {full(graph, is_native(sequence.dtype) ? sequence.dtype : DType::f32, {0}, 0.0),
          full(graph, DType::i64, {0, most_axes}, 0.0), full(graph, DType::i64, {0}, 0.0),
          std::nullopt};
}

Item item_of(PackedSequence sequence) {
  Item item;
  item.packed = std::make_shared<const PackedSequence>(std::move(sequence));
  return item;
}

Value element_at(ControlFlow& flow, const PackedSequence& sequence, const Expr& position) {
  if (!sequence.form) fail("the sequence is empty");
  Shape shape;
  for (const std::optional<Expr>& common : *sequence.form) {
    const Value size = pick(pick(sequence.shapes, 0, position), 0, std::ssize(shape));
    shape.push_back(common ? *common : flow.measure(size, {.hint = typical_size}));
  }
  const bool all_alike = std::ranges::all_of(*sequence.form, &std::optional<Expr>::has_value);
  const Expr offset = all_alike ? position * product(shape) : offset_of(flow, sequence, position);
  flow.graph.require_at_least(sequence.elements->size(), offset + product(shape),
                              "a tensor lies within its sequence");
  return reshape(slice(sequence.elements, 0, offset, product(shape)), shape);
}

PackedSequence with_element(ControlFlow& flow, const PackedSequence& sequence, const Expr& position,
                            Value element) {
  const PackedSequence added = pack_layers(unsqueeze(element, 0));
  if (position == sequence.length()) return joined_sequences({sequence, added});
  return joined_sequences(
      {front_of(flow, sequence, position), added, back_of(flow, sequence, position)});
}

PackedSequence without_element(ControlFlow& flow, const PackedSequence& sequence,
                               const Expr& position) {
  return joined_sequences(
      {front_of(flow, sequence, position), back_of(flow, sequence, position + 1)});
}

Value stacked(ControlFlow& flow, const PackedSequence& sequence) {
  Shape shape = {sequence.length()};
  for (int axis = 0; axis < std::ssize(sequence.form.value()); ++axis) {
    shape.push_back(common_size(flow, sequence, axis));
  }
  return reshape(sequence.elements, shape);
}

Value concatenated(ControlFlow& flow, const PackedSequence& sequence, int axis) {
  Graph& graph = flow.graph;
  const Value lengths = pick(sequence.shapes, 1, axis);
  const std::optional<Expr>& each = sequence.form.value()[axis];
  const Expr total = each ? *each * sequence.length() : flow.measure(sum(lengths, {0}, false));
  Shape shape;
  for (int other = 0; other < std::ssize(sequence.form.value()); ++other) {
    shape.push_back(other == axis ? total : common_size(flow, sequence, other));
  }
  const Expr outer = product(part_of(shape, 0, axis));
  const Expr inner = product(part_of(shape, axis + 1));
  if (outer == 1) return reshape(sequence.elements, shape);
  if (each) {
    const Value layers = reshape(sequence.elements, {sequence.length(), outer, *each * inner});
    return reshape(move_axis(layers, 0, 1), shape);
  }

  // Counting the ends up to each place on the axis tells which tensor it is in.
  const Value ends = scan(ReduceOp::sum, lengths, 0);
  const Value marks =
      scatter(full(graph, DType::i64, {total + 1}, 0.0), full(graph, DType::i64, ends->shape, 1.0),
              {Expr::variable(1, total + 1)}, {ends}, {total + 1}, ReduceOp::sum);
  const Value owners = slice(scan(ReduceOp::sum, marks, 0), 0, 0, total);
  const Value first = take(sub(ends, lengths), 0, owners);
  const Value earlier_rows = add(mul(first, size_value(graph, outer - 1)), count_up(graph, total));
  const Value rows =
      add(mul(unsqueeze(count_up(graph, outer), 1), take(lengths, 0, owners)), earlier_rows);
  return reshape(take(reshape(sequence.elements, {outer * total, inner}), 0, rows), shape);
}

Items packed(Graph& graph, Items items) {
  for (Item& item : items) {
    if (item.sequence) item = item_of(pack(graph, item));
  }
  return items;
}

std::vector<Value> tensors_of(const Items& items) {
  std::vector<Value> tensors;
  for (const Item& item : items) {
    if (item.tensor != nullptr) tensors.push_back(item.tensor);
    if (!item.packed) continue;
    tensors.insert(tensors.end(),
                   {item.packed->elements, item.packed->shapes, item.packed->starts});
  }
  return tensors;
}

Items with_tensors(Items items, std::span<const Value> tensors) {
  size_t next = 0;
  for (Item& item : items) {
    if (item.tensor != nullptr) item.tensor = tensors[next++];
    if (!item.packed) continue;
    item = item_of({tensors[next], tensors[next + 1], tensors[next + 2], item.packed->form});
    next += 3;
  }
  return items;
}

bool are_alike(const Item& a, const Item& b) {
  const auto agree = [](Value x, Value y) {
    return x->dtype == y->dtype && x->rank() == y->rank();
  };
  return !a.choice && !b.choice && std::ranges::equal(tensors_of({a}), tensors_of({b}), agree);
}

bool widen_forms(Items& items, const Items& others) {
  bool changed = false;
  for (size_t i = 0; i < items.size(); ++i) {
    if (!items[i].packed) continue;
    PackedSequence wider = *items[i].packed;
    wider.form = common_form(wider.form, others[i].packed->form);
    changed |= wider.form != items[i].packed->form;
    items[i] = item_of(std::move(wider));
  }
  return changed;
}

}  // namespace quench::importer
