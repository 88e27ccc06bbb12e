#include <algorithm>
#include <optional>
#include <unordered_map>

#include "passes/packed_weights.h"
#include "passes/passes.h"
#include "passes/ranges.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// Of an activation function, spelled out, and a bias or a norm's scale before it.
constexpr size_t most_steps = 24;

/// Whether the value is the same in every row or in every column, as a bias or a norm's scale is.
bool is_side_input(Value value) { return value->is_fixed() || ir::repeats(value); }

/// Pointwise steps that make a value from one other, and from side inputs.
struct Chain {
  Value root = nullptr;
  std::vector<Value> steps;  ///< Operands first.
};

std::optional<Chain> chain_to(Value end) {
  Chain chain;
  for (std::vector<Value> pending = {end}; !pending.empty();) {
    const Value value = pending.back();
    pending.pop_back();
    if (is_side_input(value) || std::ranges::count(chain.steps, value) > 0) continue;
    if (value->is<op::Pointwise>() && chain.steps.size() < most_steps) {
      chain.steps.push_back(value);
      pending.insert(pending.end(), value->operands.begin(), value->operands.end());
    } else if (chain.root == nullptr || chain.root == value) {
      chain.root = value;
    } else {
      return std::nullopt;
    }
  }
  std::ranges::sort(chain.steps, {}, &Node::id);
  return chain.root != nullptr ? std::optional(chain) : std::nullopt;
}

/// The chain's steps on another root. `side` gives what takes the place of each side input.
Value replay(const Chain& chain, Value root, const std::function<Value(Value)>& side) {
  std::unordered_map<Value, Value> made = {{chain.root, root}};
  Value last = root;
  for (const Value step : chain.steps) {
    std::vector<Value> operands;
    for (const Value operand : step->operands) {
      operands.push_back(made.contains(operand) ? made.at(operand) : side(operand));
    }
    last = made[step] = ir::rebuild(step, operands);
  }
  return last;
}

/// Whether these steps alone use what they read, side inputs apart. Any other user would keep the
/// old products alive.
bool is_closed(const std::vector<Value>& steps, const Users& users) {
  std::unordered_map<Value, int> uses;
  for (const Value step : steps) {
    for (const Value operand : step->operands) {
      if (!is_side_input(operand)) ++uses[ir::source_of(operand)];
    }
  }
  return std::ranges::all_of(uses,
                             [&](const auto& use) { return users.of(use.first) <= use.second; });
}

/// The product, computed with the two halves of its columns interleaved.
Value paired_product(Value input, Value weights) {
  const Expr half = floor_div(weights->shape[0], 2);
  const Index in_weights = variables_over(weights->shape);
  const Value interleaved =
      ir::reindex(weights, weights->shape,
                  {mod(in_weights[0], 2) * half + floor_div(in_weights[0], 2), in_weights[1]});
  const Value product = ir::matmul_transposed(input, interleaved);
  const Index at = variables_over(product->shape);
  return ir::reindex(product, product->shape,
                     {at[0], mod(at[1], half) * 2 + floor_div(at[1], half)});
}

bool is_plain_product(Value node, const Precisions& precisions) {
  return node->is<op::MatMul>() && node->rank() == 2 && node->reads_inputs &&
         node->operands[1]->is_fixed() && node->shape[1].constant() % 8 == 0 &&
         precisions.pinned(node->origin) == NodePrecision();
}

using Sides = std::optional<std::pair<Value, Value>>;

/// Two products of one input, as views of one.
Sides pair_siblings(Value left, Value right, const Precisions& precisions) {
  const Value a = ir::source_of(left);
  const Value b = ir::source_of(right);
  if (!is_plain_product(a, precisions) || !is_plain_product(b, precisions) ||
      a->operands[0] != b->operands[0] || a->shape != b->shape || !ir::keeps_order(left) ||
      !ir::keeps_order(right) || derives_from_tiny_constant(a->operands[1]) ||
      derives_from_tiny_constant(b->operands[1]) ||
      packed_bits(a->operands[1]) != packed_bits(b->operands[1])) {
    return std::nullopt;
  }
  credit(*a->graph, {a, b});
  const Value both =
      paired_product(a->operands[0], ir::concat({a->operands[1], b->operands[1]}, 0));
  const Expr& half = a->shape[1];
  return std::pair(ir::reshape(ir::slice(both, 1, 0, half), left->shape),
                   ir::reshape(ir::slice(both, 1, half, half), right->shape));
}

/// The two halves of one product's columns. What lies between, such as a bias, is done to each.
Sides pair_halves(Value left, Value right, const Precisions& precisions, const Users& users) {
  const Value whole = ir::source_of(left);
  const std::optional<Chain> chain = chain_to(whole);
  if (!chain || !is_plain_product(chain->root, precisions) || left->size() * 2 != whole->size() ||
      !is_closed(chain->steps, users)) {
    return std::nullopt;
  }
  const Value product = chain->root;
  const Expr half = floor_div(product->shape[1], 2);
  const Expr position = flatten(variables_over(left->shape), left->shape);
  const auto starts_at = [&](Value view, const Expr& column) {
    return provably_equal(ir::address_of(view),
                          floor_div(position, half) * half + position + column);
  };
  if (!(starts_at(left, 0) && starts_at(right, half)) &&
      !(starts_at(right, 0) && starts_at(left, half))) {
    return std::nullopt;
  }
  credit(*product->graph, {product});
  const Value both = paired_product(product->operands[0], product->operands[1]);
  const auto side = [&](Value view) {
    const auto seen = [&](Value x) { return ir::reindex(x, view->shape, ir::view_of(view).index); };
    return replay(*chain, seen(both), seen);
  };
  return std::pair(side(left), side(right));
}

}  // namespace

void pair_gates(Graph& graph, const PassOptions& options) {
  if (!options.target.pairs_columns) return;
  rewrite(graph, [&](const Site& site) -> Value {
    const Value gate = site.node;
    if (!ir::is_op(gate, ScalarOp::mul) || !is_float(gate->dtype)) return nullptr;
    const std::optional<Chain> left = chain_to(gate->operands[0]);
    const std::optional<Chain> right = left ? chain_to(gate->operands[1]) : std::nullopt;
    if (!left || !right || left->root == right->root || ir::is_guarded(left->root) ||
        ir::is_guarded(right->root)) {
      return nullptr;
    }
    std::vector<Value> steps = left->steps;
    steps.insert(steps.end(), right->steps.begin(), right->steps.end());
    steps.push_back(gate);
    if (!is_closed(steps, site.users)) return nullptr;
    const Sides sides = ir::source_of(left->root) == ir::source_of(right->root)
                            ? pair_halves(left->root, right->root, options.precision, site.users)
                            : pair_siblings(left->root, right->root, options.precision);
    if (!sides) return nullptr;
    return ir::mul(replay(*left, sides->first, std::identity()),
                   replay(*right, sides->second, std::identity()));
  });
}

}  // namespace quench::passes
