// norm(x) W  ->  scale * (x W') + b, where the scale of a row needs only the sums of x and x * x.

#include <unordered_map>

#include "passes/passes.h"
#include "passes/precision.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

using ir::is_op;

/// Looks through reshapes that keep the rows, and through one cast between float types.
Value bare(Value value, bool may_convert = true) {
  if (may_convert && is_op(value, ScalarOp::cast) && is_float(value->operands[0]->dtype)) {
    return bare(value->operands[0], false);
  }
  const bool keeps_rows = value->is<op::Reindex>() && ir::is_reshape(value) &&
                          value->operands[0]->rank() > 0 &&
                          value->operands[0]->shape.back() == value->shape.back();
  return keeps_rows ? bare(value->operands[0], may_convert) : value;
}

Value as_matrix(Value value) {
  const auto rows = std::span(value->shape).first(value->rank() - 1);
  return ir::reshape(value, {product(rows), value->shape.back()});
}

/// The fixed vector that the value repeats in every row, in float32.
Value per_column(Value value) {
  std::vector<bool> axes = ir::varying_axes(value);
  if (std::find(axes.begin(), axes.end() - 1, true) != axes.end() - 1) return nullptr;
  axes.back() = true;
  const Value row = ir::narrow(value, axes);
  return row->is_fixed() ? ir::cast(ir::reshape(row, {row->size()}), DType::f32) : nullptr;
}

/// The value with one element for each row, in their order, that this repeats in every column.
Value per_row(Value value) {
  if (ir::varying_axes(value).back()) return nullptr;
  std::vector<bool> axes(value->rank(), true);
  axes.back() = false;
  const Value column = ir::narrow(value, axes);
  return ir::is_reshape(column) ? ir::source_of(column) : nullptr;
}

/// If the node applies `op` to something and to what `select` accepts, moves on to the former and
/// gives the selection.
Value peel(Value& node, ScalarOp op, Value (*select)(Value)) {
  for (int side = 1; is_op(node, op) && side >= (op == ScalarOp::sub ? 1 : 0); --side) {
    if (const Value selected = select(node->operands[side])) {
      node = bare(node->operands[1 - side]);
      return selected;
    }
  }
  return nullptr;
}

Value unshaped(Value value) { return ir::is_reshape(value) ? ir::source_of(value) : value; }

/// What the node sums along the last axis.
Value summand(Value node) {
  const auto* reduce = node->as<op::Reduce>();
  const bool sums = reduce != nullptr && reduce->combine == ReduceOp::sum && reduce->axes == 1;
  return sums ? bare(node->operands[0]) : nullptr;
}

bool is_mean_of(Value node, Value x) {
  if (!is_op(node, ScalarOp::div) || summand(unshaped(node->operands[0])) != x) return false;
  const auto count = ir::known_uniform(node->operands[1]);
  return count && to_double(*count) == static_cast<double>(x->shape.back().constant());
}

/// (x - mean) * scale * gain + shift, where all but x and the scale are optional.
class Norm {
 public:
  explicit Norm(Value normalised) : x_(bare(normalised)) {
    shift_ = peel(x_, ScalarOp::add, per_column);
    gain_ = peel(x_, ScalarOp::mul, per_column);
    scale_ = peel(x_, ScalarOp::mul, per_row);
    centred_ = x_;
    const Value mean = peel(x_, ScalarOp::sub, per_row);
    if (mean == nullptr || !is_mean_of(mean, x_)) x_ = centred_;
  }

  Value x() const { return x_; }
  bool centres() const { return x_ != centred_; }
  bool is_valid() const {
    return scale_ != nullptr && scale_->reads_inputs && is_statistic(scale_);
  }

  /// The same as the product of the norm and these weights.
  Value times(Value weights) const {
    const Value w = ir::cast(weights, DType::f32);
    Value folded = gain_ != nullptr ? ir::mul(w, gain_) : w;
    // Weights that sum to zero do not see the mean.
    if (centres()) folded = ir::sub(folded, ir::mean(folded, {1}, true));
    const Value product = ir::matmul_transposed(as_matrix(x_), ir::cast(folded, weights->dtype));
    Value result =
        ir::mul(ir::cast(product, DType::f32), ir::cast(from_moments(scale_), DType::f32));
    if (shift_ != nullptr) {
      result = ir::add(result, ir::reduce(ReduceOp::sum, ir::mul(w, shift_), {1}, false));
    }
    return ir::cast(result, weights->dtype);
  }

 private:
  bool sums_squares(Value node) const {
    const Value square = summand(node);
    return square != nullptr && node->dtype == DType::f32 && is_op(square, ScalarOp::mul) &&
           square->operands[0] == square->operands[1] && bare(square->operands[0]) == centred_;
  }

  /// Whether the node is a short formula of the sum of squares of each row.
  bool is_statistic(Value node, int depth = 8) const {
    node = unshaped(node);
    if (ir::known_uniform(node) || sums_squares(node)) return true;
    return depth > 0 && node->is<op::Pointwise>() &&
           std::ranges::all_of(node->operands, [&](Value x) { return is_statistic(x, depth - 1); });
  }

  /// A statistic as a column, and without the centred values.
  Value from_moments(Value node) const {
    node = unshaped(node);
    const Value rows = ir::cast(as_matrix(x_), DType::f32);
    if (const auto uniform = ir::known_uniform(node)) {
      return ir::full(*node->graph, node->dtype, {rows->shape[0], 1}, *uniform);
    }
    if (node->is<op::Pointwise>()) {
      std::vector<ir::Operand> operands;
      for (const Value operand : node->operands) operands.emplace_back(from_moments(operand));
      const ScalarOp op = node->as<op::Pointwise>()->scalar;
      return op == ScalarOp::cast ? ir::cast(operands[0].value, node->dtype)
                                  : ir::apply(op, operands);
    }
    const Value squares = ir::reduce(ReduceOp::sum, ir::mul(rows, rows), {1}, true);
    if (!centres()) return squares;
    const Value sum = ir::reduce(ReduceOp::sum, rows, {1}, true);
    const Value mean = ir::mul(sum, 1 / static_cast<double>(rows->shape[1].constant()));
    return ir::maximum(ir::sub(squares, ir::mul(sum, mean)), 0.0);
  }

  Value x_;
  Value centred_ = nullptr;
  Value scale_ = nullptr;
  Value gain_ = nullptr;
  Value shift_ = nullptr;
};

/// Multiplying x itself must lose nothing that storing x has not lost already. TF32 would round
/// away the differences between values that share a large mean.
bool may_defer(Value node, const PrecisionPolicy& precision, const Target& target) {
  if (!node->is<op::MatMul>() || node->rank() != 2 || !node->reads_inputs ||
      !node->operands[1]->is_fixed() ||
      node->operands[1]->shape[1].constant() % target.channel_multiple != 0) {
    return false;
  }
  const Norm norm(node->operands[0]);
  if (!norm.is_valid() || norm.x()->is<op::Reindex>() || norm.x()->dtype != node->dtype)
    return false;
  const DType stored = precision.storage_type(norm.x());
  return stored == operand_type(precision.math(node), 0) && (is_half(stored) || !norm.centres());
}

}  // namespace

void defer_norms(Graph& graph, const PassOptions& options) {
  if (!options.target.norms_after_products) return;
  const std::vector<Value> nodes = graph.live_nodes();
  const PrecisionPolicy precision(graph, nodes, options.precision);
  std::unordered_map<Value, Value> norm_of;
  std::unordered_map<Value, int> products;
  for (const Value node : nodes) {
    if (!may_defer(node, precision, options.target)) continue;
    ++products[norm_of[node] = ir::source_of(node->operands[0])];
  }
  rewrite(graph, [&](const Site& site) -> Value {
    const auto found = norm_of.find(site.original);
    if (found == norm_of.end()) return nullptr;
    const std::vector<Value>& operands = site.node->operands;
    // A norm that something else reads must be computed anyway.
    if (site.users.of(operands[0]) > products.at(found->second)) return nullptr;
    const Norm norm(operands[0]);
    return norm.is_valid() ? norm.times(operands[1]) : nullptr;
  });
}

}  // namespace quench::passes
