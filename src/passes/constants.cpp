#include "passes/constants.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "base/limits.h"
#include "ir/recipes.h"
#include "ir/reference.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// A result may be this large, or this many times the constants behind it. Beyond that the
/// memory costs more than the arithmetic.
constexpr double generous_size = 1 << 22;
constexpr double generous_growth = 4;
/// A mask made of a few comparisons is quicker to compute than to load.
constexpr int cheap_formula = 16;
constexpr int not_a_formula = 1 << 16;

class Selection {
 public:
  explicit Selection(const Graph& graph) : facts_(graph) {
    const std::vector<Value> nodes = graph.live_nodes();
    for (const Value node : nodes) measure(node);
    for (const Port& output : graph.outputs) facts_[output.value].wanted = true;
    std::for_each(nodes.rbegin(), nodes.rend(), [&](Value node) { visit(node); });
  }

  /// Each chosen node, and the fixed value that it is a broadcast of.
  const std::vector<std::pair<Value, Value>>& chosen() const { return chosen_; }

 private:
  struct Facts {
    double stored_size = 0;  ///< Of the constants behind it.
    int formula_cost = 0;
    bool wanted = false;
    bool is_weight = false;
  };

  void measure(Value node) {
    Facts& own = facts_[node];
    if (const auto* pointwise = node->as<op::Pointwise>()) {
      own.formula_cost = op_cost(pointwise->scalar);
    } else if (!node->is<op::Reindex>() && !node->is<op::Iota>() && !ir::known_uniform(node)) {
      own.formula_cost = not_a_formula;
    }
    if (node->is<op::Constant>()) own.stored_size = ir::typical_size(node);
    for (const Value operand : node->operands) {
      own.stored_size += facts_[operand].stored_size;
      own.formula_cost = std::min(own.formula_cost + facts_[operand].formula_cost, not_a_formula);
    }
  }

  Value core_to_fold(Value node) const {
    const Facts& own = facts_[node];
    const Value source = ir::source_of(node);
    if (!source->is_fixed() || node->size() == 0) return nullptr;
    const Value core = ir::narrow(node, ir::varying_axes(node));
    const bool is_done = ir::source_of(core)->is<op::Constant>() && ir::is_reshape(core);
    if (!core->is_fixed() || (is_done && ir::source_of(core) == source)) return nullptr;
    if (own.is_weight) return core;
    // A view that repeats in a less simple way is left to read its smaller source.
    const double size = ir::typical_size(core);
    if (size > generous_growth * ir::typical_size(source)) return nullptr;
    const bool fits = size <= std::max(generous_size, generous_growth * own.stored_size);
    return fits && own.formula_cost > cheap_formula ? core : nullptr;
  }

  void visit(Value node) {
    if (!facts_[node].wanted) return;
    if (const Value core = core_to_fold(node)) {
      chosen_.emplace_back(node, core);
      return;
    }
    for (const Value operand : node->operands) {
      facts_[operand].wanted = true;
      facts_[operand].is_weight |= ir::is_gemm(node);
    }
  }

  ir::NodeMap<Facts> facts_;
  std::vector<std::pair<Value, Value>> chosen_;
};

/// In elements of pointwise work. A product does many multiplications in the time of one.
double cost_of(Value node) {
  constexpr double product_speed = 32;
  if (node->is<op::Reindex>()) return 0;
  double cost = ir::typical_size(node);
  if (ir::is_product(node) && cost > 0) {
    const Value second = node->operands[1];
    const double depth = node->is<op::MatMul>() ? second->shape.back().hint()
                         : node->is<op::Conv>() ? ir::typical_size(second) / second->shape[0].hint()
                                                : 2.0 * second->shape[second->rank() - 2].hint();
    cost *= std::max(depth / product_speed, 1.0);
  }
  for (const Value operand : node->operands) cost = std::max(cost, ir::typical_size(operand));
  return cost;
}

/// A few nodes can describe a constant of any size.
void check_affordable(const std::vector<Value>& values) {
  double stored = 0;
  double operations = 0;
  for (const Value node : nodes_behind(values)) {
    (node->is<op::Constant>() ? stored : operations) += cost_of(node);
  }
  double elements = 0;
  for (const Value value : values) elements += ir::typical_size(value);
  const auto check = [&](double needed, double limit, std::string_view unit) {
    if (needed <= limit) return;
    const OriginPtr& origin = std::ranges::max(values, {}, ir::typical_size)->origin;
    fail(
        "the constants that the model computes, such as \"{}\", take {:.0f} {}, but the limit is "
        "{:.0f}. Store them in the model",
        origin ? origin->tensor : "", needed, unit, limit);
  };
  check(elements, limits::folded_elements + limits::folded_elements_per_stored * stored,
        "elements");
  check(operations, limits::folding_operations + limits::folding_operations_per_stored * stored,
        "operations");
}

std::vector<Tensor> compute_together(const std::vector<Value>& values, const Evaluator& evaluate) {
  Graph graph;
  std::unordered_map<Value, Value> copies;
  for (const Value node : nodes_behind(values)) {
    std::vector<Value> operands;
    for (const Value operand : node->operands) operands.push_back(copies.at(operand));
    graph.origin = node->origin;
    copies[node] = graph.intern(node->op, node->dtype, node->shape, std::move(operands));
  }
  for (const Value value : values) graph.outputs.push_back({"", copies.at(value)});
  std::vector<Tensor> tensors = evaluate ? evaluate(graph) : evaluate_graph(graph, {});
  ensure(tensors.size() == values.size(), "the evaluator gives every output");
  return tensors;
}

bool sums_floats(Value node) {
  const auto* reduce = node->as<op::Reduce>();
  return reduce != nullptr && reduce->combine == ReduceOp::sum && is_float(node->dtype);
}

}  // namespace

std::vector<Tensor> compute_constants(const std::vector<Value>& values, const Evaluator& evaluate) {
  std::unordered_set<Value> after_sums;
  const auto follows_sum = [&](Value node) { return after_sums.contains(node); };
  for (const Value node : nodes_behind(values)) {
    if (sums_floats(node) || std::ranges::any_of(node->operands, follows_sum))
      after_sums.insert(node);
  }
  std::vector<Value> others = values;
  std::erase_if(others, follows_sum);
  const std::vector<Tensor> computed = compute_together(others, evaluate);
  auto next = computed.begin();
  std::vector<Tensor> tensors;
  for (const Value value : values) {
    // What a sum is fused with decides the order of its terms, so each goes alone.
    tensors.push_back(follows_sum(value) ? compute_together({value}, evaluate).at(0) : *next++);
  }
  return tensors;
}

void fold_constants(Graph& graph, const PassOptions& options) {
  const Selection selection(graph);
  std::vector<Value> cores;
  std::unordered_map<Value, size_t> position_of_core;
  std::unordered_map<Value, size_t> position_of;
  for (const auto& [node, core] : selection.chosen()) {
    const auto [known, added] = position_of_core.emplace(core, cores.size());
    if (added) cores.push_back(core);
    position_of[node] = known->second;
  }
  if (cores.empty()) return;
  check_affordable(cores);
  const std::vector<Tensor> tensors = compute_constants(cores, options.evaluate);
  const std::vector<Value> recipes = ir::recipes_of(cores);

  rewrite(graph, [&](const Site& site) -> Value {
    const auto found = position_of.find(site.original);
    if (found == position_of.end()) return nullptr;
    const Value core = ir::derived_constant(graph, tensors[found->second], recipes[found->second]);
    return ir::broadcast_to(core, site.original->shape);
  });
}

}  // namespace quench::passes
