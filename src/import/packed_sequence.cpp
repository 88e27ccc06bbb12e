#include "import/packed_sequence.h"

#include <algorithm>

#include "base/error.h"
#include "import/formulas.h"
#include "ir/symbols.h"

namespace quench::importer {
namespace {

using Form = PackedSequence::Form;

constexpr int most_axes = 8;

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
  std::optional<Form> form;
  for (const PackedSequence& part : parts) {
    elements.push_back(part.elements);
    shapes.push_back(part.shapes);
    form = common_form(form, part.form);
  }
  return {concat(elements, 0), concat(shapes, 0), form};
}

/// Where the elements of the tensor at that position begin.
Expr offset_of(Flow& flow, const PackedSequence& sequence, const Expr& position) {
  Expr total = sequence.elements->size();
  if (position == sequence.length()) return total;
  const Value sizes = reduce(ReduceOp::product, slice(sequence.shapes, 0, 0, position), {1}, false);
  Expr offset = flow.measure(sum(sizes, {0}, false), {.hint = 0});
  flow.graph.require_at_least(total, offset, "a tensor lies within its sequence");
  return offset;
}

PackedSequence front_of(Flow& flow, const PackedSequence& sequence, const Expr& end) {
  return {slice(sequence.elements, 0, 0, offset_of(flow, sequence, end)),
          slice(sequence.shapes, 0, 0, end), sequence.form};
}

PackedSequence back_of(Flow& flow, const PackedSequence& sequence, const Expr& start) {
  const auto rest = [](Value x, const Expr& first) {
    return slice(x, 0, first, max(x->shape[0] - first, 0));
  };
  return {rest(sequence.elements, offset_of(flow, sequence, start)), rest(sequence.shapes, start),
          sequence.form};
}

}  // namespace

PackedSequence pack_layers(Value layers) {
  Graph& graph = *layers->graph;
  const Shape each = part_of(layers->shape, 1);
  if (each.size() > most_axes) {
    fail("the tensors of a sequence that changes at run time may have at most {} axes", most_axes);
  }
  const Value row = sizes(graph, joined({each, Shape(most_axes - each.size(), 1)}), {most_axes});
  return {reshape(layers, {layers->size()}), broadcast_to(row, {layers->shape[0], most_axes}),
          form_of(graph, each)};
}

PackedSequence pack(Graph& graph, const Item& sequence) {
  if (sequence.packed) return *sequence.packed;
  std::vector<PackedSequence> parts;
  for (const Item& element : sequence.as_sequence()) {
    parts.push_back(pack_layers(unsqueeze(element.as_tensor(), 0)));
  }
  if (!parts.empty()) return joined_sequences(parts);
  return {full(graph, is_native(sequence.dtype) ? sequence.dtype : DType::f32, {0}, 0.0),
          full(graph, DType::i64, {0, most_axes}, 0.0), std::nullopt};
}

Item item_of(PackedSequence sequence) {
  Item item;
  item.packed = std::make_shared<const PackedSequence>(std::move(sequence));
  return item;
}

Value element_at(Flow& flow, const PackedSequence& sequence, const Expr& position) {
  if (!sequence.form) fail("the sequence is empty");
  constexpr int64_t typical_size = 8;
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

PackedSequence with_element(Flow& flow, const PackedSequence& sequence, const Expr& position,
                            Value element) {
  return joined_sequences({front_of(flow, sequence, position), pack_layers(unsqueeze(element, 0)),
                           back_of(flow, sequence, position)});
}

PackedSequence without_element(Flow& flow, const PackedSequence& sequence, const Expr& position) {
  return joined_sequences(
      {front_of(flow, sequence, position), back_of(flow, sequence, position + 1)});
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
    if (item.packed) tensors.insert(tensors.end(), {item.packed->elements, item.packed->shapes});
  }
  return tensors;
}

Items with_tensors(Items items, std::span<const Value> tensors) {
  size_t next = 0;
  for (Item& item : items) {
    if (item.tensor != nullptr) item.tensor = tensors[next++];
    if (!item.packed) continue;
    item = item_of({tensors[next], tensors[next + 1], item.packed->form});
    next += 2;
  }
  return items;
}

bool are_alike(const Item& a, const Item& b) {
  const auto agree = [](Value x, Value y) {
    return x->dtype == y->dtype && x->rank() == y->rank();
  };
  return std::ranges::equal(tensors_of({a}), tensors_of({b}), agree);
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
