// norm(x) W  ->  scale * (x W' - mean * sum(W')) + b, with one mean and one scale for each row.
//
// W' is centred, so that a large mean cancels before it can take digits from the accumulator.
// Rounding W' to half leaves a little of the mean, which sum(W') takes away again. Where x itself
// is rounded to half on its way to the product, that costs as much, and the term is left out (rule
// 3).

#include <unordered_map>
#include <unordered_set>

#include "ir/recipes.h"
#include "passes/packed_weights.h"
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

  /// Whether weights that half holds still fit there with the gain in them.
  bool has_moderate_gain() const {
    constexpr double far = 16;
    return gain_ == nullptr ||
           ir::test_range(gain_, {.low = 1 / far, .high = far, .zero_is_below = true}).is_within();
  }

  /// The norm itself, as a matrix, with the statistics that times() uses.
  Value matrix() const {
    Value result = ir::mul(centres() ? ir::sub(rows(), row_means()) : rows(), row_scales());
    if (gain_ != nullptr) result = ir::mul(result, gain_);
    return shift_ != nullptr ? ir::add(result, shift_) : result;
  }

  /// The same as the product of the norm and these weights, plus the bias if there is one.
  Value times(Value weights, Value bias) const {
    const Value w = ir::cast(weights, DType::f32);
    Value folded = gain_ != nullptr ? ir::mul(w, gain_) : w;
    if (centres()) folded = ir::sub(folded, ir::mean(folded, {1}, true));
    folded = ir::cast(folded, x_->dtype);

    Value result = ir::cast(ir::matmul_transposed(as_matrix(x_), folded), DType::f32);
    if (centres() && is_half(x_->dtype)) {
      const Value rest = ir::reduce(ReduceOp::sum, ir::cast(folded, DType::f32), {1}, false);
      result = ir::sub(result, ir::mul(row_means(), rest));
    }
    result = ir::mul(result, row_scales());
    if (shift_ != nullptr) {
      const Value shifts = ir::reduce(ReduceOp::sum, ir::mul(w, shift_), {1}, false);
      bias = bias != nullptr ? ir::add(bias, shifts) : shifts;
    }
    return ir::cast(bias != nullptr ? ir::add(result, bias) : result, weights->dtype);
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

  Value rows() const { return ir::cast(as_matrix(x_), DType::f32); }
  Value row_means() const { return ir::mean(rows(), {1}, true); }
  Value row_squares() const {
    const Value terms = centres() ? ir::sub(rows(), row_means()) : rows();
    return ir::reduce(ReduceOp::sum, ir::mul(terms, terms), {1}, true);
  }

  /// A constant row normalises to exact zeros, however large its scale is. This is no comparison,
  /// which would keep x in float32.
  Value row_scales() const {
    const Value scale = ir::cast(from_moments(scale_), DType::f32);
    return centres() ? ir::mul(scale, ir::minimum(ir::mul(row_squares(), 0x1p126), 1.0)) : scale;
  }

  /// A statistic as a column, in the form that schedule/moments.h knows.
  Value from_moments(Value node) const {
    node = unshaped(node);
    if (const auto uniform = ir::known_uniform(node)) {
      return ir::full(*node->graph, node->dtype, {rows()->shape[0], 1}, *uniform);
    }
    if (!node->is<op::Pointwise>()) return row_squares();
    std::vector<ir::Operand> operands;
    for (const Value operand : node->operands) operands.emplace_back(from_moments(operand));
    const ScalarOp op = node->as<op::Pointwise>()->scalar;
    return op == ScalarOp::cast ? ir::cast(operands[0].value, node->dtype)
                                : ir::apply(op, operands);
  }

  Value x_;
  Value centred_ = nullptr;
  Value scale_ = nullptr;
  Value gain_ = nullptr;
  Value shift_ = nullptr;
};

/// The values that a product's epilogue computes, and so stores before a norm reads them.
ir::NodeMap<bool> find_epilogues(const Graph& graph, const std::vector<Value>& nodes) {
  ir::NodeMap<bool> found(graph);
  for (const Value node : nodes) {
    const bool continues = node->is<op::Pointwise>() || node->is<op::Concat>() ||
                           (node->is<op::Reindex>() && !ir::is_broadcast(node));
    found[node] =
        ir::is_product(node) ||
        (continues && std::ranges::any_of(node->operands, [&](Value x) { return found[x]; }));
  }
  return found;
}

/// Multiplying x itself must lose nothing that storing x would not lose anyway. TF32 would round
/// away the differences between values that share a large mean.
bool may_defer(Value node, const PrecisionPolicy& precision, const Target& target,
               const ir::NodeMap<bool>& in_epilogue) {
  if (!node->is<op::MatMul>() || node->rank() != 2 || !node->reads_inputs ||
      !node->operands[1]->is_fixed() ||
      node->operands[1]->shape[1].constant() % target.channel_multiple != 0) {
    return false;
  }
  // Beyond the product, the norm would lie ahead of the decision too.
  if (precision.decisions().feeds_decision(node)) return false;
  const Norm norm(node->operands[0]);
  if (!norm.is_valid() || norm.x()->is<op::Reindex>()) return false;
  // Under autocast, half products read norms of a float32 residual stream. They take its type.
  const bool widens = norm.x()->dtype == DType::f32 && is_half(node->dtype);
  if (norm.x()->dtype != node->dtype && !widens) return false;
  if ((norm.centres() || widens) && packed_bits(node->operands[1]) != 0) return false;
  const DType stored = precision.storage_type(norm.x());
  if (stored != operand_type(precision.math(node), 0)) return false;
  if (!is_half(stored)) return !norm.centres();
  return is_half(norm.x()->dtype) ? norm.has_moderate_gain() : in_epilogue[norm.x()];
}

/// The products that a norm moves past, and the residual connections that then compute it anew.
class Deferrals {
 public:
  Deferrals(const Graph& graph, const PassOptions& options) {
    const std::vector<Value> nodes = graph.live_nodes();
    const PrecisionPolicy precision(graph, nodes, options.precision);
    const ir::NodeMap<bool> in_epilogue = find_epilogues(graph, nodes);
    for (const Value node : nodes) {
      if (may_defer(node, precision, options.target, in_epilogue)) {
        readers_[ir::source_of(node->operands[0])].push_back(node);
        deferred_.insert(node);
      }
      // A post-norm block adds its input to its last product, whose epilogue can normalise it.
      for (size_t side = 0; is_op(node, ScalarOp::add) && side < 2; ++side) {
        const Value operand = node->operands[side];
        const auto known = readers_.find(ir::source_of(operand));
        if (known != readers_.end() && bare(operand, false) == known->first &&
            in_epilogue[node->operands[1 - side]] && !precision.decisions().feeds_decision(node) &&
            residuals_.emplace(node, side).second) {
          known->second.push_back(node);
        }
      }
    }
  }

  Value replace(const Site& site) {
    const Value node = site.node;
    if (deferred_.contains(site.original)) {
      const std::optional<Norm> norm = norm_at(site, 0);
      if (!norm) return nullptr;
      const Value result = norm->times(node->operands[1], nullptr);
      products_.emplace(result, std::pair(*norm, node->operands[1]));
      return result;
    }
    if (const auto residual = residuals_.find(site.original); residual != residuals_.end()) {
      const std::optional<Norm> norm = norm_at(site, residual->second);
      if (!norm) return nullptr;
      std::vector<Value> operands = node->operands;
      operands[residual->second] = ir::reshape(ir::cast(norm->matrix(), node->dtype), node->shape);
      return ir::add(operands[0], operands[1]);
    }
    // The layer's bias joins the norm's shift.
    for (size_t side = 0; is_op(node, ScalarOp::add) && side < 2; ++side) {
      const auto product = products_.find(node->operands[side]);
      if (product == products_.end() || !site.users.is_sole(product->first)) continue;
      const auto& [norm, weights] = product->second;
      if (const Value bias = per_column(node->operands[1 - side])) return norm.times(weights, bias);
    }
    return nullptr;
  }

 private:
  std::optional<Norm> norm_at(const Site& site, size_t side) const {
    // A norm that something else reads must be computed anyway.
    const std::vector<Value>& readers = readers_.at(ir::source_of(site.original->operands[side]));
    if (site.users.of(site.node->operands[side]) > std::ssize(readers)) return std::nullopt;
    const Norm norm(site.node->operands[side]);
    return norm.is_valid() ? std::optional(norm) : std::nullopt;
  }

  std::unordered_map<Value, std::vector<Value>> readers_;  ///< Of each norm.
  std::unordered_set<Value> deferred_;
  std::unordered_map<Value, size_t> residuals_;  ///< With the side that has the norm.
  std::unordered_map<Value, std::pair<Norm, Value>> products_;  ///< New ones, with their weights.
};

}  // namespace

void defer_norms(Graph& graph, const PassOptions& options) {
  if (!options.target.norms_after_products) return;
  Deferrals deferrals(graph, options);
  rewrite(graph, [&](const Site& site) { return deferrals.replace(site); });
}

}  // namespace quench::passes
