// A relative position bias sorts each distance between a query and a key into a bucket, with
// logarithms and divisions. There are far fewer distances than pairs.

#include <bit>
#include <unordered_map>

#include "ir/folding.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// In additions. Causal and banded masks cost less, and stay as attention kernels know them.
constexpr int cheaper_than_a_table = 16;

/// A value whose element depends only on its coordinate along `ahead` less that along `behind`.
struct ByDistance {
  int ahead = 0;
  int behind = 0;
  Value table = nullptr;  ///< From the least distance to the greatest.
  int cost = 0;
};

/// The table as a value of the whole shape.
Value spread(const ByDistance& value, const Shape& shape) {
  const Index at = variables_over(shape);
  return ir::reindex(value.table, shape,
                     {at[value.ahead] - at[value.behind] + shape[value.behind] - 1});
}

/// Where the distance itself is made, from positions and sizes.
std::optional<ByDistance> as_distance(Value value) {
  if (value->dtype != DType::i64 || value->rank() < 2) return std::nullopt;
  const auto formula = ir::symbolic_element(value, variables_over(value->shape), false);
  if (!formula || std::popcount(formula->variable_mask()) != 2) return std::nullopt;
  const uint64_t axes = formula->variable_mask();
  const int ahead = std::countr_zero(axes);
  const int behind = static_cast<int>(std::bit_width(axes)) - 1;
  const auto step = stride_of(*formula, ahead);
  if (!step || (*step != 1 && *step != -1) || stride_of(*formula, behind) != -*step) {
    return std::nullopt;
  }
  const Expr at_zero = substitute(*formula, Index(value->rank()));
  constexpr int64_t far_from_overflow = int64_t{1} << 40;
  if (at_zero.range().min < -far_from_overflow || at_zero.range().max > far_from_overflow) {
    return std::nullopt;
  }
  const Expr count = max(value->shape[ahead] + value->shape[behind] - 1, 0);
  const Expr distance = Expr::variable(0, count) - value->shape[behind] + 1;
  return ByDistance{ahead, behind, ir::iota(*value->graph, {count}, at_zero + *step * distance)};
}

class DistanceFinder {
 public:
  Value operator()(const Site& site) {
    const Value node = site.original;
    if (node->reads_inputs) return nullptr;
    auto found = node->is<op::Pointwise>() ? through_pointwise(node) : through_view(node);
    if (!found) found = as_distance(node);
    if (!found) return nullptr;
    found_.emplace(node, *found);
    const bool pays = found->cost > cheaper_than_a_table &&
                      ir::typical_size(node) >= 2 * ir::typical_size(found->table);
    return pays ? spread(*found, node->shape) : nullptr;
  }

 private:
  std::optional<ByDistance> through_pointwise(Value node) const {
    const auto is_found = [&](Value operand) { return found_.contains(operand); };
    const auto first = std::ranges::find_if(node->operands, is_found);
    if (first == node->operands.end()) return std::nullopt;
    ByDistance result = found_.at(*first);
    int cost = 0;
    std::vector<Value> tables;
    for (const Value operand : node->operands) {
      if (const auto uniform = ir::known_uniform(operand)) {
        tables.push_back(ir::full(*node->graph, operand->dtype, result.table->shape, *uniform));
        continue;
      }
      if (!is_found(operand)) return std::nullopt;
      const ByDistance& other = found_.at(operand);
      if (other.ahead != result.ahead || other.behind != result.behind) return std::nullopt;
      tables.push_back(other.table);
      cost = std::max(cost, other.cost);
    }
    result.table = ir::rebuild(node, tables);
    result.cost = cost + op_cost(node->as<op::Pointwise>()->scalar);
    return result;
  }

  /// Only a view that keeps both axes whole.
  std::optional<ByDistance> through_view(Value node) const {
    const Value source = ir::source_of(node);
    if (ir::is_guarded(node) || !found_.contains(source)) return std::nullopt;
    ByDistance result = found_.at(source);
    const Index at = variables_over(node->shape);
    for (int* axis : {&result.ahead, &result.behind}) {
      const auto moved = std::ranges::find(at, ir::view_of(node).index[*axis]) - at.begin();
      if (moved == node->rank() || node->shape[moved] != source->shape[*axis]) return std::nullopt;
      *axis = static_cast<int>(moved);
    }
    return result;
  }

  std::unordered_map<Value, ByDistance> found_;
};

}  // namespace

void tabulate_distances(Graph& graph, const PassOptions& /*options*/) {
  rewrite(graph, DistanceFinder());
}

}  // namespace quench::passes
