// A sequence is a list of values while its length and the positions in it are known when building.
// Otherwise it is packed.

#include <algorithm>

#include "base/error.h"
#include "import/formulas.h"
#include "import/loops.h"
#include "import/operators.h"
#include "import/packed_sequence.h"

namespace quench::importer {
namespace {

Expr length_of(const Item& sequence) {
  return sequence.packed ? sequence.packed->length() : std::ssize(sequence.as_sequence());
}

/// Input `i` as a position in the sequence. `room` is 1 if the place after the end is one.
Expr position_in(const OnnxNode& node, int i, int room = 0) {
  const Expr length = length_of(node.item(0));
  Expr position = length + room - 1;
  if (node.has_input(i)) {
    node.scalar_input(i);
    const Expr given = node.offsets(i, 0)[0];
    position = node.flow().abbreviate(given + length * less_than(given, 0));
  }
  node.graph().require_at_least(min(position, length + room - 1 - position), 0,
                                "the position must be inside the sequence");
  return position;
}

bool stays_a_list(const Item& sequence, const Expr& position) {
  return sequence.sequence && position.is_constant();
}

Item at(const OnnxNode& node, const Item& sequence, const Expr& position) {
  if (stays_a_list(sequence, position)) return sequence.as_sequence()[position.constant()];
  return element_at(node.flow(), pack(node.graph(), sequence), position);
}

Item inserted(const OnnxNode& node, const Item& sequence, const Expr& position,
              const Item& element) {
  if (!stays_a_list(sequence, position)) {
    return item_of(
        with_element(node.flow(), pack(node.graph(), sequence), position, element.as_tensor()));
  }
  Items elements = sequence.as_sequence();
  elements.insert(elements.begin() + position.constant(), element);
  return Item::sequence_of(std::move(elements));
}

Item empty_sequence(DType dtype) {
  Item sequence = Item::sequence_of({});
  sequence.dtype = dtype;
  return sequence;
}

/// Sequences of `count` items each. `items_at` gives those at one position.
Items tabulate_sequences(const OnnxNode& node, const Expr& count, size_t sequences,
                         const std::function<Items(const Expr&)>& items_at) {
  constexpr int64_t longest_list = 4096;
  if (count.is_constant() && count.constant() <= longest_list) {
    std::vector<Items> lists(sequences);
    for (int64_t position = 0; position < count.constant(); ++position) {
      const Items items = items_at(position);
      for (size_t i = 0; i < sequences; ++i) lists[i].push_back(items[i]);
    }
    Items results;
    for (Items& list : lists) results.push_back(Item::sequence_of(std::move(list)));
    return results;
  }
  // The sequences need their element types before the loop that fills them.
  Items empties;
  node.flow().record([&] {
    for (const Item& item : items_at(node.graph().add_symbol({0, largest_size}, 0))) {
      empties.push_back(empty_sequence(item.as_tensor()->dtype));
    }
    return std::vector<Value>();
  });
  return repeat(node.flow(), count, empties, [&](const Expr& position, Items state) {
    const Items items = items_at(position);
    for (size_t i = 0; i < sequences; ++i) {
      state[i] = inserted(node, state[i], length_of(state[i]), items[i]);
    }
    return ItemTrip{state};
  });
}

Item sequence_empty(const OnnxNode& node) {
  return empty_sequence(node.dtype("dtype", DType::f32));
}
Item sequence_construct(const OnnxNode& node) { return Item::sequence_of(node.items()); }
Item sequence_at(const OnnxNode& node) { return at(node, node.item(0), position_in(node, 1)); }
Value sequence_length(const OnnxNode& node) {
  return size_value(node.graph(), length_of(node.item(0)));
}

Item sequence_insert(const OnnxNode& node) {
  return inserted(node, node.item(0), position_in(node, 2, 1), node.item(1));
}

Item sequence_erase(const OnnxNode& node) {
  const Expr position = position_in(node, 1);
  if (!stays_a_list(node.item(0), position)) {
    return item_of(without_element(node.flow(), pack(node.graph(), node.item(0)), position));
  }
  Items elements = node.item(0).as_sequence();
  if (elements.size() == 1) return empty_sequence(elements[0].dtype);
  elements.erase(elements.begin() + position.constant());
  return Item::sequence_of(std::move(elements));
}

Outputs sequence_map(const OnnxNode& node) {
  const onnx::Graph& body = node.subgraph("body");
  const Expr length = length_of(node.item(0));
  for (const Item& input : node.items()) {
    if (input.tensor != nullptr) continue;
    node.graph().require_equal(length_of(input), length, "the sequences must be equally long");
  }
  return tabulate_sequences(node, length, body.outputs.size(), [&](const Expr& position) {
    Items arguments;
    for (const Item& input : node.items()) {
      arguments.push_back(input.tensor != nullptr ? input : at(node, input, position));
    }
    return node.run(body, arguments, position);
  });
}

Item split_by_lengths(const OnnxNode& node, Value x, int axis) {
  const Value lengths = cast(node.input_of_rank(1, 1), DType::i64);
  if (lengths->size().is_constant()) {
    const std::vector<Value> parts = split(x, axis, node.sizes(1));
    return Item::sequence_of({parts.begin(), parts.end()});
  }
  const Value starts = sub(scan(ReduceOp::sum, lengths, 0), lengths);
  return tabulate_sequences(node, lengths->size(), 1, [&](const Expr& position) {
    const Expr start = node.flow().measure(pick(starts, 0, position), {.hint = 0});
    const Expr length = node.flow().measure(pick(lengths, 0, position), {.hint = 1});
    node.graph().require_at_least(x->shape[axis], start + length, "the parts must fit in the axis");
    return Items{slice(x, axis, start, length)};
  })[0];
}

Item split_to_sequence(const OnnxNode& node) {
  const Value x = node.input(0);
  const int axis = node.axis(x->rank(), 0);
  if (node.has_input(1) && node.input(1)->rank() > 0) return split_by_lengths(node, x, axis);
  const Expr& size = x->shape[axis];
  const Expr length = node.has_input(1) ? node.size(1) : 1;
  node.graph().require_at_least(length, 1, "the parts' length must be positive");
  // ONNX says that a given length overrides keepdims. PyTorch's unbind, and ONNX Runtime, do not.
  const bool keeps_axis = length != 1 || node.flag("keepdims", true);
  if (length == 1 && !size.is_constant()) {
    const Value layers = move_axis(x, axis, 0);
    return item_of(pack_layers(keeps_axis ? unsqueeze(layers, axis + 1) : layers));
  }
  return tabulate_sequences(node, ceil_div(size, max(length, 1)), 1, [&](const Expr& position) {
    const Expr start = position * length;
    const Value part = slice(x, axis, start, max(min(length, size - start), 0));
    return Items{keeps_axis ? part : pick(part, axis, 0)};
  })[0];
}

Value concat_packed(const OnnxNode& node, const PackedSequence& sequence) {
  ControlFlow& flow = node.flow();
  node.graph().require_at_least(sequence.length(), 1, "the sequence may not be empty");
  if (!sequence.form) fail("the sequence is empty");
  const int rank = static_cast<int>(sequence.form->size());
  if (!node.flag("new_axis")) return concatenated(flow, sequence, node.axis(rank));
  return move_axis(stacked(flow, sequence), 0, node.axis(rank + 1));
}

Value concat_from_sequence(const OnnxNode& node) {
  if (node.item(0).packed) return concat_packed(node, *node.item(0).packed);
  std::vector<Value> parts;
  for (const Item& element : node.item(0).as_sequence()) parts.push_back(element.as_tensor());
  if (parts.empty()) fail("the sequence is empty");
  const int rank = parts.front()->rank();
  return node.flag("new_axis") ? stack(parts, node.axis(rank + 1)) : concat(parts, node.axis(rank));
}

// An optional that has an element is that element.
Item optional(const OnnxNode& node) { return node.has_input(0) ? node.item(0) : Item(); }
Item optional_element(const OnnxNode& node) { return node.item(0); }
Value optional_has_element(const OnnxNode& node) {
  return scalar(node.graph(), DType::boolean, int64_t{node.has_input(0) ? 1 : 0});
}

}  // namespace

Operators sequence_operators() {
  return {
      {"ConcatFromSequence", concat_from_sequence},
      {"Optional", optional},
      {"OptionalGetElement", optional_element},
      {"OptionalHasElement", optional_has_element},
      {"SequenceAt", sequence_at},
      {"SequenceConstruct", sequence_construct},
      {"SequenceEmpty", sequence_empty},
      {"SequenceErase", sequence_erase},
      {"SequenceInsert", sequence_insert},
      {"SequenceLength", sequence_length},
      {"SequenceMap", sequence_map},
      {"SplitToSequence", split_to_sequence},
  };
}

}  // namespace quench::importer
