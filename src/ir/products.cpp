// The builder's matrix products and attention.

#include "ir/products.h"

#include "base/error.h"
#include "ir/builder.h"
#include "ir/folding.h"

namespace quench::ir {
namespace {

Shape batch_of(Value matrix) { return {matrix->shape.begin(), matrix->shape.end() - 2}; }

}  // namespace

Value matmul_transposed(Value a, Value b) {
  check_types(a, b);
  Graph& graph = *a->graph;
  const Expr& m = a->shape[a->rank() - 2];
  const Expr& n = b->shape[b->rank() - 2];
  const Expr& k = b->shape.back().is_constant() ? b->shape.back() : a->shape.back();
  graph.require_equal(a->shape.back(), b->shape.back(), "the inner sizes of a product must agree");
  a = slice(a, a->rank() - 1, 0, k);
  b = slice(b, b->rank() - 1, 0, k);
  const Shape batch = broadcast_shapes(graph, batch_of(a), batch_of(b));
  const Shape result = joined(batch, {m, n});
  if (k == 0 || product(result) == 0) return full(graph, a->dtype, result, 0.0);

  if (!has_product_kernels(a->dtype)) {
    const Value terms = mul(unsqueeze(a, a->rank() - 1), unsqueeze(b, b->rank() - 2));
    return reduce(ReduceOp::sum, terms, {terms->rank() - 1}, false);
  }
  if (product(batch_of(b)) == 1) {
    const Expr rows = product(batch_of(a)) * m;
    const std::vector<Value> operands = {reshape(a, {rows, k}), reshape(b, {n, k})};
    return reshape(make(op::MatMul{}, a->dtype, {rows, n}, operands), result);
  }
  return make(op::MatMul{}, a->dtype, result,
              {broadcast_to(a, joined(batch, {m, k})), broadcast_to(b, joined(batch, {n, k}))});
}

Value matmul(Value a, Value b) {
  if (a->rank() == 0 || b->rank() == 0) fail("a matrix product cannot take a scalar");
  const Value result = matmul_transposed(
      a->rank() == 1 ? unsqueeze(a, 0) : a,
      b->rank() == 1 ? unsqueeze(b, 0) : move_axis(b, b->rank() - 1, b->rank() - 2));
  Shape shape = result->shape;
  if (a->rank() == 1) shape.erase(shape.end() - 2);
  if (b->rank() == 1) shape.pop_back();
  return reshape(result, shape);
}

Value attention(Value q, Value k, Value v, Value scale, Value bias, op::Attention attention) {
  check_types(q, k);
  Graph& graph = *q->graph;
  const auto rows = [](Value matrix) { return matrix->shape[matrix->rank() - 2]; };
  graph.require_equal(q->shape.back(), k->shape.back(), "queries and keys must be equally long");
  graph.require_equal(rows(k), rows(v), "there must be a value for each key");
  const Shape batch =
      broadcast_shapes(graph, broadcast_shapes(graph, batch_of(q), batch_of(k)), batch_of(v));
  const Shape scores = joined(batch, {rows(q), rows(k)});
  return make(attention, v->dtype, joined(batch, {rows(q), v->shape.back()}),
              {broadcast_to(q, joined(batch, {rows(q), q->shape.back()})),
               broadcast_to(k, joined(batch, {rows(k), q->shape.back()})),
               broadcast_to(v, joined(batch, {rows(k), v->shape.back()})),
               broadcast_to(cast(scale, DType::f32), scores),
               broadcast_to(cast(bias, DType::f32), scores)});
}

}  // namespace quench::ir
