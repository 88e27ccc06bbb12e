#include "import/formulas.h"
#include "import/indices.h"
#include "import/loops.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

Value matmul_node(const OnnxNode& node) { return matmul(node.input(0), node.input(1)); }

Value transposed(Value x) { return x->rank() < 2 ? x : move_axis(x, x->rank() - 1, x->rank() - 2); }

Value gemm(const OnnxNode& node) {
  const Value a = node.input(0, 1);
  const Value b = node.input_of_rank(1, 2);
  const double alpha = node.real("alpha", 1);
  const double beta = node.has_input(2) ? node.real("beta", 1) : 0;
  const auto times = [](Value x, double factor) {
    return factor == 1 ? x : cast(mul(as_float(x), factor), x->dtype);
  };
  const Value y = times(
      matmul(node.flag("transA") ? transposed(a) : a, node.flag("transB") ? transposed(b) : b),
      alpha);
  return beta == 0 ? y : add(y, broadcast_to(times(node.input(2), beta), y->shape));
}

Value grouped_matmul(const OnnxNode& node) {
  const Value weights = node.input_of_rank(1, 3);
  const auto [groups, is_valid] =
      checked_between(node.flow(), node.input_of_rank(2, 2), 0, weights->shape[0] - 1, "group");
  // Every group's product, then the chosen ones: this reads the weights once, with no copy per row.
  const Value all =
      matmul(node.input_of_rank(0, 2), node.flag("transB") ? transposed(weights) : weights);
  const Shape shape = {all->shape[1], groups->shape[1], all->shape[2]};
  const Value y = take_along(move_axis(all, 0, 1), 1, broadcast_to(unsqueeze(groups, 2), shape));
  return zero_unless(is_valid,
                     node.has_input(3) ? add(y, take(node.input_of_rank(3, 2), 0, groups)) : y);
}

/// Gaussian elimination with partial pivoting. Each step removes the first column and one row.
Value determinant(const OnnxNode& node) {
  Graph& graph = node.graph();
  const Value matrices = node.input(0, 2);
  const int rows = matrices->rank() - 2;
  const int columns = rows + 1;
  const Shape batch = part_of(matrices->shape, 0, rows);
  const auto eliminate = [&](const Expr& /*trip*/, const std::vector<Value>& state) {
    Value x = state[0];
    const Expr size = x->shape[rows];
    graph.require_at_least(size, 1, "a row is left");
    x = with_shape(x, joined({batch, {size, size}}), "the matrices");
    const Value best = position_of(ReduceOp::max, abs(slice(x, columns, 0, 1)), rows);
    const Value place = along(count_up(graph, size), rows, x->rank());
    const Value order = select(equal(place, 0), best, select(equal(place, best), 0, place));
    x = take_along(x, rows, broadcast_to(order, x->shape));
    const Value top = slice(x, rows, 0, 1);
    const Value below = slice(x, rows, 1, size - 1);
    const Value pivot = slice(top, columns, 0, 1);
    const Value factors = div(slice(below, columns, 0, 1), select(equal(pivot, 0), 1, pivot));
    return ControlFlow::Trip{{slice(sub(below, mul(factors, top)), columns, 1, size - 1),
                              mul(state[1], select(equal(best, 0), pivot, neg(pivot)))}};
  };
  const Expr& size = matrices->shape[rows];
  graph.require_equal(size, matrices->shape[columns], "the matrices must be square");
  const Value ones = full(graph, matrices->dtype, joined({batch, {1, 1}}), 1.0);
  return reshape(iterate(node.flow(), size, {matrices, ones}, eliminate).state[1], batch);
}

}  // namespace

Operators matrix_operators() {
  return {
      {"Det", determinant, Types::widened},
      {"Gemm", gemm},
      {"GroupedMatMul", grouped_matmul},
      {"MatMul", matmul_node},
  };
}

}  // namespace quench::importer
