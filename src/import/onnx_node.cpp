#include "import/onnx_node.h"

#include <fmt/format.h>
#include <quench/errors.h>

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "import/operators.h"
#include "import/scope.h"
#include "ir/builder.h"
#include "ir/text.h"

namespace quench::importer {
namespace {

template <typename T>
const T& only(const std::vector<T>& values, std::string_view attribute, std::string_view kind) {
  if (values.size() != 1) fail("the attribute \"{}\" must be {}", attribute, kind);
  return values.front();
}

/// The inputs whose elements, and not only whose shapes, the value depends on.
std::vector<std::string> inputs_behind(Value value) {
  std::vector<std::string> names;
  for (const Value node : nodes_behind({value})) {
    const auto* input = node->as<op::Input>();
    if (input != nullptr && input->position < std::ssize(node->graph->inputs)) {
      names.push_back(node->graph->inputs[input->position].name);
    }
  }
  return names;
}

}  // namespace

Item Item::sequence_of(std::vector<Item> elements) {
  Item item;
  item.sequence = std::make_shared<const Items>(std::move(elements));
  return item;
}

Value Item::as_tensor() const {
  if (choice) fail("expected a tensor of a fixed rank. Give each Squeeze its axes");
  if (tensor == nullptr)
    fail("expected a tensor, but found {}", is_nothing() ? "nothing" : "a sequence");
  return tensor;
}

const Items& Item::as_sequence() const {
  if (!sequence) fail("expected a sequence, but found {}", is_nothing() ? "nothing" : "a tensor");
  return *sequence;
}

Setting::Setting(std::string_view key, Dims values) {
  name = key;
  integers = std::move(values);
}

Setting::Setting(std::string_view key, double value) {
  name = key;
  reals = {static_cast<float>(value)};
}

Setting::Setting(std::string_view key, const char* value) {
  name = key;
  strings = {value};
}

int resolve_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail("there is no axis {} among {} axes", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> resolve_axes(const Dims& axes, int rank) {
  if (rank > limits::rank) fail("a tensor has {} axes, but the limit is {}", rank, limits::rank);
  std::vector<int> resolved;
  for (const int64_t axis : axes) {
    resolved.push_back(resolve_axis(axis, rank));
    if (std::ranges::count(resolved, resolved.back()) > 1) fail("axis {} is listed twice", axis);
  }
  return resolved;
}

void fail_unknown(Value value, std::string_view what) {
  if (const std::vector<std::string> inputs = inputs_behind(value); !inputs.empty()) {
    const std::string message = fmt::format(
        "{} must be known when the engine is built, but it depends on the values of the model's "
        "input \"{}\". Make that input a constant",
        what, fmt::join(inputs, "\", \""));
    throw DetailedError(message, {.kind = ErrorKind::needs_constant_input, .tensors = inputs});
  }
  if (value->reads_inputs) {
    fail(
        "{} must be known when the engine is built, but only a run can tell it. Make it a constant",
        what);
  }
  fail(
      "{} must be known when the engine is built, but it depends on a dynamic size. Give the "
      "model's inputs fixed shapes",
      what);
}

ControlFlow& OnnxNode::flow() const { return scope_.flow(); }

onnx::Node OnnxNode::resolved() const {
  onnx::Node node = node_;
  node.attributes.clear();
  for (const auto& [name, value] : attributes_) node.attributes.emplace_back(*value).name = name;
  return node;
}

bool OnnxNode::shares_caches() const { return scope_.options().shares_caches; }

uint64_t OnnxNode::identity() const { return scope_.identity_of(node_); }

const std::vector<Expr>& OnnxNode::trips() const { return scope_.trips(); }

const Item& OnnxNode::item(int i) const {
  if (!has_input(i)) fail("input {} is missing", i);
  return inputs_[i];
}

Value OnnxNode::input(int i, int least_rank) const {
  const Value value = item(i).as_tensor();
  if (value->rank() < least_rank) {
    fail("input {} must have at least {} axes, but it is {}", i, least_rank, type_text(value));
  }
  return value;
}

Value OnnxNode::input_of_rank(int i, int rank) const {
  const Value value = input(i);
  if (value->rank() != rank)
    fail("input {} must have {} axes, but it is {}", i, rank, type_text(value));
  return value;
}

std::vector<Value> OnnxNode::inputs() const {
  std::vector<Value> values{input(0)};
  for (int i = 1; i < std::ssize(inputs_); ++i) values.push_back(input(i));
  return values;
}

Value OnnxNode::scalar_input(int i) const {
  graph().require_equal(input(i)->size(), 1, fmt::format("input {} must have one element", i));
  return ir::reshape(input(i), {});
}

std::vector<Value> OnnxNode::elements(int i) const {
  constexpr int64_t most_elements = 4096;
  const Expr count = input(i)->size();
  if (!count.is_constant() || count.constant() > most_elements) {
    fail("input {} must be a short list of fixed length, but it is {}", i, type_text(input(i)));
  }
  const Value list = ir::reshape(input(i), {count});
  std::vector<Value> values;
  for (int64_t k = 0; k < count.constant(); ++k) {
    values.push_back(ir::cast(ir::reindex(list, {}, {k}), DType::i64));
  }
  return values;
}

std::optional<Shape> OnnxNode::known_list(int i) const {
  const Value value = ir::cast(input(i), DType::i64);
  if (value->size() == Expr(0)) return Shape();
  if (std::optional<Shape> sizes = ir::known_sizes(value)) return sizes;
  const std::optional<Tensor> tensor = ir::known_tensor(value);
  if (!tensor) return std::nullopt;
  Shape sizes;
  for (int64_t k = 0; k < tensor->size(); ++k) sizes.emplace_back(to_integer(tensor->get(k)));
  return sizes;
}

Shape OnnxNode::measured_list(int i, const Expectation& expected) const {
  if (std::optional<Shape> known = known_list(i)) return *std::move(known);
  Shape list;
  for (const Value element : elements(i)) list.push_back(flow().measure(element, expected));
  return list;
}

Shape OnnxNode::sizes(int i) const {
  // Hints multiply, and a tensor of that size may be made for tuning.
  constexpr int64_t one_of_several = 16;
  return measured_list(i,
                       input(i)->size() == 1 ? Expectation() : Expectation{.hint = one_of_several});
}

Expr OnnxNode::size(int i) const {
  if (input(i)->size() != 1) return flow().measure(scalar_input(i));
  return sizes(i).front();
}

Shape OnnxNode::offsets(int i, int64_t hint) const {
  return measured_list(i, Expectation::offset(hint));
}

Shape OnnxNode::offsets_from(std::string_view attribute, int i, int64_t hint) const {
  return has(attribute) || !has_input(i) ? to_shape(integers(attribute)) : offsets(i, hint);
}

Dims OnnxNode::known_integers(int i) const {
  const std::optional<Shape> known = known_list(i);
  const std::optional<Dims> integers = known ? static_dims(*known) : std::nullopt;
  if (!integers) fail_unknown(input(i), fmt::format("input {}", i));
  return *integers;
}

int64_t OnnxNode::known_integer(int i) const {
  scalar_input(i);
  return known_integers(i).front();
}

std::vector<double> OnnxNode::known_reals(int i) const {
  const std::optional<Tensor> tensor = ir::known_tensor(input(i));
  if (!tensor) fail_unknown(input(i), fmt::format("input {}", i));
  std::vector<double> reals;
  for (int64_t k = 0; k < tensor->size(); ++k) reals.push_back(to_double(tensor->get(k)));
  return reals;
}

std::optional<Dims> OnnxNode::integers_from(std::string_view attribute, int i) const {
  if (has(attribute)) return integers(attribute);
  return has_input(i) ? std::optional(known_integers(i)) : std::nullopt;
}

const onnx::Attribute& OnnxNode::attribute(std::string_view name) const {
  const auto found = attributes_.find(name);
  if (found == attributes_.end()) fail("the attribute \"{}\" is missing", name);
  return *found->second;
}

int64_t OnnxNode::integer(std::string_view name, std::optional<int64_t> fallback) const {
  return fallback && !has(name) ? *fallback : only(attribute(name).integers, name, "an integer");
}

bool OnnxNode::flag(std::string_view name, bool fallback) const {
  return integer(name, fallback ? 1 : 0) != 0;
}

double OnnxNode::real(std::string_view name, std::optional<double> fallback) const {
  return fallback && !has(name) ? *fallback : only(attribute(name).reals, name, "a float");
}

std::string OnnxNode::text(std::string_view name, const char* fallback) const {
  if (fallback != nullptr && !has(name)) return fallback;
  return only(attribute(name).strings, name, "a string");
}

std::string OnnxNode::choice(std::string_view name,
                             std::initializer_list<std::string_view> choices) const {
  std::string chosen = text(name, "");
  if (chosen.empty()) return std::string(*choices.begin());
  if (std::ranges::count(choices, chosen) == 0) {
    fail("the attribute \"{}\" is \"{}\", but must be one of {}", name, chosen,
         fmt::join(choices, ", "));
  }
  return chosen;
}

DType OnnxNode::dtype(std::string_view name, std::optional<DType> fallback) const {
  if (fallback && integer(name, 0) == 0) return *fallback;
  const auto dtype = static_cast<DType>(std::clamp<int64_t>(integer(name), 0, UINT8_MAX));
  if (!onnx::is_known(dtype)) fail("the element type {} is not supported", onnx::type_name(dtype));
  return dtype;
}

int OnnxNode::axis(int rank, std::optional<int64_t> fallback) const {
  return resolve_axis(integer("axis", fallback), rank);
}

Tensor OnnxNode::tensor(std::string_view name) const {
  return only(attribute(name).tensors, name, "a tensor");
}

const onnx::Graph& OnnxNode::subgraph(std::string_view name) const {
  return only(attribute(name).graphs, name, "a graph");
}

Dims OnnxNode::integers(std::string_view name) const {
  return has(name) ? attribute(name).integers : Dims{};
}

std::vector<float> OnnxNode::reals(std::string_view name) const {
  return has(name) ? attribute(name).reals : std::vector<float>{};
}

std::vector<std::string> OnnxNode::texts(std::string_view name) const {
  return has(name) ? attribute(name).strings : std::vector<std::string>{};
}

Dims OnnxNode::integers(std::string_view name, int count, int64_t fallback) const {
  Dims values = integers(name);
  if (values.empty()) values.assign(count, fallback);
  if (std::ssize(values) != count) {
    fail("the attribute \"{}\" must have {} values, but it has {}", name, count, values.size());
  }
  return values;
}

Items OnnxNode::run(const onnx::Graph& subgraph, const Items& arguments, const Expr& trip) const {
  return scope_.run_nested(node_, subgraph, arguments, trip);
}

Items OnnxNode::call(std::string_view op_type, Items inputs,
                     const std::vector<Setting>& settings) const {
  Attributes attributes;
  for (const Setting& setting : settings) attributes[setting.name] = &setting;
  return find_operator(op_type, "")
      ->apply(node_, std::move(inputs), std::move(attributes), newest_opset, scope_);
}

}  // namespace quench::importer
