#include "tensorrt/layers/writer.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "base/limits.h"
#include "tensorrt/deduction.h"

namespace quench::tensorrt {

onnx::Attribute attribute(std::string name, int64_t value) {
  return {.name = std::move(name), .type = onnx::Attribute::Type::integer, .integers = {value}};
}

onnx::Attribute attribute(std::string name, Dims values) {
  return {.name = std::move(name),
          .type = onnx::Attribute::Type::integers,
          .integers = std::move(values)};
}

onnx::Attribute attribute(std::string name, std::string_view text) {
  return {.name = std::move(name),
          .type = onnx::Attribute::Type::string,
          .strings = {std::string(text)}};
}

onnx::Attribute real_attribute(std::string name, double value) {
  return {.name = std::move(name),
          .type = onnx::Attribute::Type::real,
          .reals = {static_cast<float>(value)}};
}

int64_t checked_member(int64_t value, int64_t count, std::string_view enumeration) {
  if (value < 0 || value >= count) fail("{} is not a member of {}", value, enumeration);
  return value;
}

std::string_view by_member(int64_t value, std::string_view enumeration,
                           std::initializer_list<std::string_view> entries) {
  return entries.begin()[checked_member(value, std::ssize(entries), enumeration)];
}

DType promoted(DType a, DType b) {
  if (a == b || b == DType::boolean) return a;
  if (a == DType::boolean) return b;
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  if (is_float(a)) return a == DType::f64 || b == DType::f64 ? DType::f64 : DType::f32;
  return std::max(bit_width(a), bit_width(b)) > 32 ? DType::i64 : DType::i32;
}

LayerWriter::LayerWriter(const Network& network, Deduction& deduction, LayerId id, Purpose purpose)
    : network_(network), deduction_(deduction), layer_(network.layers()[id]), purpose_(purpose) {
  settings_ = *layer_.settings;
  settings_.to_type = wanted_type();
  const bool needs_rank = defaults_need_rank(layer_.type, settings_);
  settings_ = with_defaults(layer_.type, settings_, needs_rank ? rank(0) - hidden_axes() : 0);
}

const Name& LayerWriter::output_key() const {
  return network_.tensors()[*layer_.first_output()].key;
}

std::optional<DType> LayerWriter::wanted_type() const {
  if (layer_.settings->to_type || !layer_.converts_output()) return layer_.settings->to_type;
  if (layer_.output_types.contains(0)) return layer_.output_types.at(0);
  const std::optional<DType>& bound = network_.tensors()[*layer_.first_output()].dtype;
  return bound == DType::i8 ? std::nullopt : bound;
}

// Inputs

TensorId LayerWriter::input_id(int i) const {
  if (!has_input(i)) fail("input {} is missing. Give it with set_input", i);
  return *layer_.input(i);
}

Name LayerWriter::input(int i) const { return network_.tensors()[input_id(i)].key; }

DType LayerWriter::dtype(int i) const { return deduction_.type_of(network_, input_id(i)).dtype; }

Dims LayerWriter::shape(int i) const { return *deduction_.type_of(network_, input_id(i)).shape; }

Name LayerWriter::input_as(int i, DType type) {
  return dtype(i) == type ? input(i) : cast(input(i), type);
}

DType LayerWriter::common_type(int first) const {
  DType type = dtype(first);
  for (int i = first + 1; i < input_count(); ++i) {
    if (has_input(i)) type = promoted(type, dtype(i));
  }
  return type;
}

void LayerWriter::require_equal_ranks() const {
  for (int i = 1; i < input_count(); ++i) {
    if (rank(i) == rank(0)) continue;
    fail("its inputs must have one rank, but they have {} and {} axes. Add axes with a shuffle",
         rank(0) - hidden_axes(), rank(i) - hidden_axes());
  }
}

std::vector<Integer> LayerWriter::integers_of(int i) {
  if (hidden_axes() > 0) fail("input {} needs a network with the flag EXPLICIT_BATCH", i);
  const Dims sizes = shape(i);
  const int64_t count = sizes.empty() ? 1 : sizes[0];
  if (!is_integer(dtype(i)) || sizes.size() > 1 || count < 0 || count > limits::rank) {
    fail("input {} must be a short list of integers, of a fixed length, but it is {} {}", i,
         to_string(dtype(i)), tuple_text(sizes));
  }
  const Name all = reshape(input_as(i, DType::i64), list(Dims{count}));
  std::vector<Integer> values;
  for (int64_t k = 0; k < count; ++k) {
    const std::optional<int64_t> known = deduction_.element_of(network_, input_id(i), k);
    values.push_back({known, known ? "" : node("Gather", {all, list(Dims{k})})});
  }
  return values;
}

std::vector<Integer> LayerWriter::integers_or(int i, const Dims& setting) {
  if (has_input(i)) return integers_of(i);
  std::vector<Integer> values;
  for (const int64_t value : setting) values.push_back({value});
  return values;
}

// Axes

int64_t LayerWriter::axis(int64_t given, int64_t rank) const {
  const int64_t visible = rank - hidden_axes();
  if (given < -visible || given >= visible) fail("there is no axis {} among {}", given, visible);
  return given < 0 ? given + rank : given + hidden_axes();
}

Dims LayerWriter::masked_axes() const {
  const auto mask = static_cast<uint64_t>(*settings_.axis_mask);
  Dims axes;
  for (int64_t place = 0; place < 64; ++place) {
    if (((mask >> place) & 1U) != 0) axes.push_back(axis(place, rank(0)));
  }
  return axes;
}

int64_t LayerWriter::only_masked_axis() const {
  const Dims axes = masked_axes();
  if (axes.size() != 1)
    fail("its axes are {}, but must be one bit: 1 << axis", *settings_.axis_mask);
  return axes[0];
}

// Writing

Name LayerWriter::new_name() { return inner_name(output_key(), std::to_string(names_++)); }

std::vector<Name> LayerWriter::node(std::string_view op_type, std::vector<Name> inputs,
                                    Attributes attributes, int outputs) {
  std::vector<Name> names(outputs);
  for (Name& name : names) name = new_name();
  graph_.nodes.push_back({.name = layer_.name,
                          .op_type = std::string(op_type),
                          .inputs = std::move(inputs),
                          .outputs = names,
                          .attributes = std::move(attributes)});
  return names;
}

Name LayerWriter::node(std::string_view op_type, std::vector<Name> inputs, Attributes attributes) {
  return node(op_type, std::move(inputs), std::move(attributes), 1)[0];
}

Name LayerWriter::cast(const Name& x, DType type) {
  return node("Cast", {x}, {attribute("to", static_cast<int64_t>(type))});
}

Name LayerWriter::constant(Tensor tensor) {
  graph_.initializers.push_back({new_name(), std::move(tensor)});
  return graph_.initializers.back().name;
}

Name LayerWriter::number(Scalar value, DType type) {
  return constant(Tensor::filled(type, {}, value));
}

Name LayerWriter::list(const Dims& values) {
  return constant(Tensor::of_integers({std::ssize(values)}, values));
}

Name LayerWriter::list(const Integer& value) {
  return value.known ? list(Dims{*value.known}) : value.list;
}

Name LayerWriter::list(std::span<const Integer> values) {
  Dims known;
  for (const Integer& value : values) {
    if (value.known) known.push_back(*value.known);
  }
  if (known.size() == values.size()) return list(known);
  std::vector<Name> lists;
  for (const Integer& value : values) lists.push_back(list(value));
  return join(std::move(lists));
}

Name LayerWriter::sizes(const Name& x, int64_t first, int64_t end) {
  return node("Shape", {x}, {attribute("start", first), attribute("end", end)});
}

Name LayerWriter::join(std::vector<Name> lists) {
  return node("Concat", std::move(lists), {attribute("axis", 0)});
}

Name LayerWriter::reshape(const Name& x, const Name& sizes) {
  return node("Reshape", {x, sizes}, {attribute("allowzero", 1)});
}

Name LayerWriter::transpose(const Name& x, const Dims& order) {
  Dims unchanged(order.size());
  std::iota(unchanged.begin(), unchanged.end(), 0);
  return order == unchanged ? x : node("Transpose", {x}, {attribute("perm", order)});
}

Name LayerWriter::move_axis(const Name& x, int64_t rank, int64_t from, int64_t to) {
  Dims order(rank);
  std::iota(order.begin(), order.end(), 0);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return transpose(x, order);
}

Name LayerWriter::weights(const Weights& given, const Dims& shape, DType type,
                          std::string_view role) {
  const int64_t count = element_count(shape);
  if (given.count != count && purpose_ == Purpose::types) {
    return node("Expand", {number(0.0, type), list(shape)});
  }
  if (given.count != count) {
    fail("its {} has {} values, but needs {}, for the shape {}", role, given.count, count,
         tuple_text(shape));
  }
  if (given.values == nullptr && count > 0) fail("the values of its {} are null", role);
  const Name name = inner_name(output_key(), role);
  graph_.initializers.push_back(
      {name, {given.dtype, shape, Bytes(nullptr, given.values, byte_size(given.dtype, count))}});
  return given.dtype == type ? name : cast(name, type);
}

onnx::Graph LayerWriter::finish(const Results& results) {
  for (size_t i = 0; i < results.size(); ++i) {
    const Name& key = network_.tensors()[*layer_.outputs[i]].key;
    if (graph_.nodes.empty() && !graph_.initializers.empty() &&
        graph_.initializers.back().name == results[i]) {
      graph_.initializers.back().name = key;
      continue;
    }
    if (graph_.nodes.empty() || graph_.nodes.back().outputs[0] != results[i] ||
        results.size() > 1) {
      node("Identity", {results[i]});
    }
    graph_.nodes.back().outputs[0] = key;
  }
  return std::move(graph_);
}

}  // namespace quench::tensorrt
