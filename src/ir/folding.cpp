#include "ir/folding.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "base/error.h"
#include "base/limits.h"
#include "base/work.h"
#include "ir/builder.h"
#include "ir/recipes.h"
#include "ir/reference.h"

namespace quench::ir {
namespace {

/// Larger constants wait for the folding pass, which has a fast evaluator.
constexpr int64_t small_constant = 4096;
/// Longer integer tensors are data, not sizes.
constexpr int64_t most_sizes = 64;

bool is_at_most(const Expr& size, int64_t limit) {
  return size.is_constant() && size.constant() <= limit;
}

std::optional<std::vector<Expr>> elements_of(Value value, int64_t limit) {
  const auto dims = static_dims(value->shape);
  if (value->reads_inputs || !dims || element_count(*dims) > limit) return std::nullopt;
  std::vector<Expr> elements;
  for (int64_t position = 0; position < element_count(*dims); ++position) {
    auto element = symbolic_element(value, unflatten(position, value->shape), true);
    if (!element) return std::nullopt;
    elements.push_back(*std::move(element));
  }
  return elements;
}

Value from_elements(Graph& graph, DType dtype, const Shape& shape, std::vector<Expr> elements) {
  if (!std::ranges::all_of(elements, &Expr::is_constant)) {
    return graph.intern(op::Sizes{std::move(elements)}, dtype, shape, {});
  }
  Tensor tensor = Tensor::allocate(dtype, evaluate(shape, {}));
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, elements[i].constant());
  return constant(graph, std::move(tensor));
}

bool is_cheap_to_fold(Value node) {
  if (!node->is_fixed() || !is_at_most(node->size(), small_constant)) return false;
  if (node->is<op::Reindex>()) {
    const Value source = node->operands[0];
    const bool is_broadcast = node->size().constant() > source->size().constant();
    return source->is<op::Constant>() && (!is_broadcast || !is_float(node->dtype));
  }
  return std::ranges::all_of(node->operands, [](Value operand) {
    const Value source = operand->is<op::Reindex>() ? operand->operands[0] : operand;
    return source->operands.empty() && is_at_most(operand->size(), small_constant);
  });
}

/// The steps of the reference evaluator, which also bound the memory that it takes.
double cost_of(Value node) {
  const auto size_of = [](Value value) { return static_cast<double>(value->size().constant()); };
  double cost = size_of(node);
  if (node->is<op::MatMul>() || node->is<op::Conv>() || node->is<op::Attention>()) {
    const Value second = node->operands[1];
    const Shape& shape = second->shape;
    const Expr depth = node->is<op::MatMul>() ? shape.back() : product(std::span(shape).subspan(1));
    cost *= static_cast<double>(depth.constant());
  }
  return cost;
}

/// Work on the constants of the file is free. What makes more of them is limited.
void check_affordable(const std::vector<Value>& nodes) {
  double stored = 0;
  for (const Value node : nodes) stored += node->is<op::Constant>() ? cost_of(node) : 0;
  double excess = 0;
  for (const Value node : nodes) excess += std::max(cost_of(node) - stored, 0.0);
  if (excess > limits::evaluated_elements) {
    fail(
        "it needs a constant that takes {:.0f} elements to compute, but the limit is {}. Store "
        "that tensor in the model",
        excess, limits::evaluated_elements);
  }
  count_work(static_cast<int64_t>(excess));
}

}  // namespace

Value make(Op op, DType dtype, Shape shape, std::vector<Value> operands) {
  Graph& graph = *operands[0]->graph;
  const Value node = graph.intern(std::move(op), dtype, std::move(shape), std::move(operands));
  if (node->reads_inputs) return node;
  if (is_cheap_to_fold(node)) return folded(node);
  if (is_float(dtype) || !node->reads_symbols) return node;
  auto elements = elements_of(node, most_sizes);
  return elements ? from_elements(graph, dtype, node->shape, *std::move(elements)) : node;
}

Value sizes(Graph& graph, std::vector<Expr> elements, const Dims& dims) {
  return from_elements(graph, DType::i64, to_shape(dims), std::move(elements));
}

Value iota(Graph& graph, const Shape& shape, const Expr& element) {
  const Value node = graph.intern(op::Iota{element}, DType::i64, shape, {});
  auto elements = elements_of(node, most_sizes);
  return elements ? from_elements(graph, DType::i64, shape, *std::move(elements)) : node;
}

std::optional<std::vector<Expr>> known_sizes(Value value) {
  if (const auto* known = value->as<op::Sizes>()) return known->elements;
  if (auto elements = elements_of(value, small_constant)) return elements;
  if (is_float(value->dtype) || !is_at_most(value->size(), small_constant)) return std::nullopt;
  const auto tensor = known_tensor(value);
  if (!tensor) return std::nullopt;
  std::vector<Expr> elements;
  for (int64_t i = 0; i < tensor->size(); ++i) elements.emplace_back(to_integer(tensor->get(i)));
  return elements;
}

std::optional<Tensor> known_tensor(Value value) {
  if (!value->is_fixed()) return std::nullopt;
  pin_value(value);
  return evaluate_fixed(value);
}

Tensor evaluate_fixed(Value value) {
  if (const auto* known = value->as<op::Constant>()) return known->peek();
  std::unordered_map<Value, Tensor> tensors;
  const std::vector<Value> nodes = nodes_behind({value});
  check_affordable(nodes);
  for (const Value node : nodes) {
    count_work(16 + std::min(node->size().constant(), small_constant) / 8);
    std::vector<Tensor> operands;
    for (const Value operand : node->operands) operands.push_back(tensors.at(operand));
    tensors[node] = evaluate_node(*node, operands, {});
  }
  return tensors.at(value);
}

std::optional<Scalar> known_uniform(Value value) {
  if (const auto* view = value->as<op::Reindex>()) {
    return view->guard.empty() ? known_uniform(value->operands[0]) : std::nullopt;
  }
  const auto* known = value->as<op::Constant>();
  if (known == nullptr || known->recipe() != nullptr || known->peek().bytes.empty() ||
      !is_native(value->dtype)) {
    return std::nullopt;
  }
  const Bytes& bytes = known->peek().bytes;
  const size_t step = byte_size(value->dtype);
  if (std::memcmp(bytes.data(), bytes.data() + step, bytes.size() - step) != 0) return std::nullopt;
  return known->peek().get(0);
}

}  // namespace quench::ir
