#include "base/error.h"
#include "import/formulas.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

const Items& sequence_input(const OnnxNode& node) { return node.item(0).as_sequence(); }

/// Input `i` as a position in the sequence. `room` is 1 if the place after the end is one.
ptrdiff_t position_in(const OnnxNode& node, int i, int room = 0) {
  const int64_t length = std::ssize(sequence_input(node));
  const int64_t position = node.has_input(i) ? node.known_integer(i) : length + room - 1;
  if (position < -length || position >= length + room)
    fail("a sequence of {} tensors has no position {}", length, position);
  return position < 0 ? position + length : position;
}

Item sequence_empty(const OnnxNode& /*node*/) { return Item::sequence_of({}); }
Item sequence_construct(const OnnxNode& node) { return Item::sequence_of(node.items()); }
Item sequence_at(const OnnxNode& node) { return sequence_input(node)[position_in(node, 1)]; }
Value sequence_length(const OnnxNode& node) {
  return size_value(node.graph(), std::ssize(sequence_input(node)));
}

Item sequence_insert(const OnnxNode& node) {
  Items elements = sequence_input(node);
  elements.insert(elements.begin() + position_in(node, 2, 1), node.item(1));
  return Item::sequence_of(std::move(elements));
}

Item sequence_erase(const OnnxNode& node) {
  Items elements = sequence_input(node);
  elements.erase(elements.begin() + position_in(node, 1));
  return Item::sequence_of(std::move(elements));
}

Outputs sequence_map(const OnnxNode& node) {
  const onnx::Graph& body = node.subgraph("body");
  const size_t length = sequence_input(node).size();
  std::vector<Items> results(body.outputs.size());
  for (size_t i = 0; i < length; ++i) {
    Items arguments;
    for (const Item& input : node.items()) {
      if (input.sequence && input.sequence->size() != length)
        fail("the sequences must be equally long");
      arguments.push_back(input.sequence ? (*input.sequence)[i] : input);
    }
    const Items outputs = node.run(body, arguments);
    for (size_t k = 0; k < outputs.size(); ++k) results[k].push_back(outputs[k]);
  }
  Items outputs;
  for (Items& result : results) outputs.push_back(Item::sequence_of(std::move(result)));
  return outputs;
}

Shape part_lengths(const OnnxNode& node, const Expr& size) {
  if (node.has_input(1) && node.input(1)->rank() > 0) return node.known_sizes(1);
  const Expr length = node.has_input(1) ? node.known_size(1) : 1;
  node.graph().require_at_least(length, 1, "the parts' length must be positive");
  Shape lengths(steps_to_unroll(ceil_div(size, max(length, 1)), "the number of parts"), length);
  if (!lengths.empty()) lengths.back() = size - length * (std::ssize(lengths) - 1);
  return lengths;
}

Item split_to_sequence(const OnnxNode& node) {
  const Value x = node.input(0);
  const int axis = node.axis(x->rank(), 0);
  const bool keeps_axis = node.has_input(1) || node.flag("keepdims", true);
  Items parts;
  for (const Value part : split(x, axis, part_lengths(node, x->shape[axis]))) {
    parts.emplace_back(keeps_axis ? part : pick(part, axis, 0));
  }
  return Item::sequence_of(std::move(parts));
}

Value concat_from_sequence(const OnnxNode& node) {
  std::vector<Value> parts;
  for (const Item& element : sequence_input(node)) parts.push_back(element.as_tensor());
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
