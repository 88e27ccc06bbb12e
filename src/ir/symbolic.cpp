// Evaluates single elements of a graph as expressions.

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/folding.h"
#include "ir/size_arithmetic.h"
#include "ir/symbols.h"

namespace quench::ir {
namespace {

using Result = SizeArithmetic::Result;

/// An integer table that is linear in its index, such as a range or the offsets of a window.
Result linear_table(const Tensor& table, const Index& index) {
  constexpr int64_t largest_table = 1 << 20;
  if (is_float(table.dtype) || table.size() == 0 || table.size() > largest_table) {
    return std::nullopt;
  }
  const auto at = [&](int64_t position) { return Expr(to_integer(table.get(position))); };
  Expr element = at(0);
  int64_t block = 1;
  for (auto axis = std::ssize(index) - 1; axis >= 0; --axis) {
    if (table.dims[axis] == 1) continue;
    const Expr slope = at(block) - at(0);
    for (int64_t position = block; position < block * table.dims[axis]; ++position) {
      if (at(position) != at(position - block) + slope) return std::nullopt;
    }
    element = element + slope * index[axis];
    block *= table.dims[axis];
  }
  return Number{element};
}

class Evaluation {
 public:
  explicit Evaluation(bool through_floats) : through_floats_(through_floats) {}

  Result element(Value node, const Index& index) {
    if (--budget_ < 0 || !is_followed(node->dtype)) return std::nullopt;
    if (const auto* known = node->as<op::Constant>()) return of_constant(node, *known, index);
    if (const auto* known = node->as<op::Sizes>()) {
      const Expr position = flatten(index, node->shape);
      if (!is_inside(position, node)) return std::nullopt;
      return Number{known->elements[position.constant()]};
    }
    if (const auto* iota = node->as<op::Iota>()) return Number{substitute(iota->element, index)};
    if (const auto* pointwise = node->as<op::Pointwise>()) {
      return of_pointwise(node, pointwise->scalar, index);
    }
    if (const auto* view = node->as<op::Reindex>()) return of_view(node, *view, index);
    if (const auto* concat = node->as<op::Concat>()) return of_concat(node, concat->axis, index);
    if (const auto* reduce = node->as<op::Reduce>()) return of_reduce(node, *reduce, index);
    return std::nullopt;
  }

  /// Whether the elements so far are what running would give. Sizes that no profile bounds may be
  /// assumed small enough. Within a profile that would mean compiling at run time.
  bool holds(Graph& graph) const {
    const std::vector<Expr>& conditions = arithmetic_.conditions();
    const auto is_likely = [&](const Expr& condition) {
      return graph.may_assume && !condition.has_variables() && condition.hint() >= 0 &&
             is_open_ended(condition) && is_set_by_inputs(graph, condition);
    };
    const auto assume = [&](const Expr& condition) { return graph.assume_at_least(condition, 0); };
    return std::ranges::all_of(conditions, is_likely) && std::ranges::all_of(conditions, assume);
  }

 private:
  /// Narrower integers wrap and half floats round at everyday sizes.
  bool is_followed(DType dtype) const {
    if (dtype == DType::f32 || dtype == DType::f64) return through_floats_;
    return dtype == DType::i64 || dtype == DType::i32 || dtype == DType::boolean;
  }

  static bool is_inside(const Expr& position, Value node) {
    return position.is_constant() && position.constant() >= 0 &&
           position.constant() < node->size().constant();
  }

  static Result of_constant(Value node, const op::Constant& known, const Index& index) {
    const Expr position = flatten(index, node->shape);
    if (!is_inside(position, node)) return linear_table(known.tensor(), index);
    return SizeArithmetic::constant(known.tensor().get(position.constant()), node->dtype);
  }

  Result of_pointwise(Value node, ScalarOp op, const Index& index) {
    const auto operand = [&](int i) { return element(node->operands[i], index); };
    const Result a = operand(0);
    if (!a) return std::nullopt;
    if (operand_count(op) == 1) return arithmetic_.unary(op, node->dtype, *a);
    if (op == ScalarOp::select && a->numerator.is_constant()) {
      return operand(a->numerator == 0 ? 2 : 1);
    }
    const Result b = operand(1);
    if (!b) return std::nullopt;
    if (op != ScalarOp::select) return arithmetic_.binary(op, node->dtype, *a, *b);
    const Result c = operand(2);
    return c ? SizeArithmetic::select(a->numerator, *b, *c) : std::nullopt;
  }

  Result of_view(Value node, const op::Reindex& view, const Index& index) {
    bool decided = true;
    for (const Expr& condition : substitute(view.guard, index)) {
      if (provably_less(condition, 0)) return SizeArithmetic::constant(view.fill, node->dtype);
      decided = decided && provably_nonnegative(condition);
    }
    if (!decided) return std::nullopt;
    return element(node->operands[0], substitute(view.index, index));
  }

  Result of_concat(Value node, int axis, Index index) {
    for (const Value part : node->operands) {
      if (provably_less(index[axis], part->shape[axis])) return element(part, index);
      index[axis] = index[axis] - part->shape[axis];
      if (!provably_nonnegative(index[axis])) break;
    }
    return std::nullopt;
  }

  Result of_reduce(Value node, const op::Reduce& reduce, const Index& index) {
    const Value source = node->operands[0];
    const Shape reduced(source->shape.end() - reduce.axes, source->shape.end());
    const Expr count = product(reduced);
    if (!count.is_constant()) return std::nullopt;
    Result total;
    for (int64_t position = 0; position < count.constant(); ++position) {
      Index full = index;
      for (const Expr& coordinate : unflatten(position, reduced)) full.push_back(coordinate);
      const Result next = element(source, full);
      total = total && next
                  ? arithmetic_.binary(combiner(reduce.combine), node->dtype, *total, *next)
                  : next;
      if (!total) break;
    }
    return total;
  }

  bool through_floats_;
  SizeArithmetic arithmetic_;
  int budget_ = 256;  // Nothing is memoised, and size arithmetic is short.
};

}  // namespace

std::optional<Expr> symbolic_element(Value value, const Index& index, bool through_floats) {
  try {
    Evaluation evaluation(through_floats);
    const Result result = evaluation.element(value, index);
    if (!result || result->error) return std::nullopt;
    std::optional<Expr> whole = exact_div(result->numerator, result->denominator);
    return whole && evaluation.holds(*value->graph) ? whole : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // Arithmetic that overflows is left to run, and wrap, as written.
  }
}

std::optional<double> symbolic_constant(Value value) {
  if (const std::optional<Tensor> tensor = known_tensor(value)) return to_double(tensor->get(0));
  try {
    Evaluation evaluation(true);
    const Result result = evaluation.element(value, {});
    if (!result || result->error || !result->numerator.is_constant() ||
        !evaluation.holds(*value->graph)) {
      return std::nullopt;
    }
    return static_cast<double>(result->numerator.constant()) /
           static_cast<double>(result->denominator.constant());
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace quench::ir
