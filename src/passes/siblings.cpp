#include <algorithm>
#include <map>
#include <unordered_map>

#include "passes/codes.h"
#include "passes/packed_weights.h"
#include "passes/passes.h"
#include "passes/ranges.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

using Consumers = ir::NodeMap<std::vector<Value>>;

/// A product, its bias, and then the steps that treat all channels alike.
struct Branch {
  Value product = nullptr;
  Value bias = nullptr;
  std::vector<Value> steps;
  Value end = nullptr;
  Value scale = nullptr;  ///< Of a product of codes. It comes before the bias.
};

/// The channels of a value that is fixed, and the same along every other axis.
Value channel_vector(Value value) {
  std::vector<bool> varies = ir::varying_axes(value);
  if (std::find(varies.begin(), varies.end() - 1, true) != varies.end() - 1) return nullptr;
  varies.back() = true;
  const Value row = ir::narrow(value, varies);
  return row->is_fixed() ? ir::reshape(row, {value->shape.back()}) : nullptr;
}

/// The only node that uses the value, if it is pointwise.
Value sole_step(Value value, const Consumers& consumers) {
  const std::vector<Value>& users = consumers[value];
  return users.size() == 1 && users[0] != nullptr && users[0]->is<op::Pointwise>() ? users[0]
                                                                                   : nullptr;
}

Branch follow(Value product, const Consumers& consumers) {
  Branch branch{product, nullptr, {}, product};
  const auto take_vector = [&](ScalarOp op) -> Value {
    const Value step = sole_step(branch.end, consumers);
    if (step == nullptr || !ir::is_op(step, op)) return nullptr;
    const Value vector = channel_vector(step->operands[step->operands[0] == branch.end ? 1 : 0]);
    if (vector != nullptr) branch.end = step;
    return vector;
  };
  if (multiplies_codes(product)) branch.scale = take_vector(ScalarOp::mul);
  branch.bias = take_vector(ScalarOp::add);
  // Only the sums of codes are wider than a half-precision model's own results.
  const Value cast = branch.scale != nullptr ? sole_step(branch.end, consumers) : nullptr;
  if (cast != nullptr && ir::is_op(cast, ScalarOp::cast) && is_half(cast->dtype)) branch.end = cast;
  while (const Value step = sole_step(branch.end, consumers)) {
    const auto is_plain = [&](Value x) { return x == branch.end || ir::known_uniform(x); };
    if (step->dtype != branch.end->dtype || !std::ranges::all_of(step->operands, is_plain)) break;
    branch.steps.push_back(step);
    branch.end = step;
  }
  return branch;
}

/// Bare products that go on to pointwise work mostly meet there, as in a gated layer. An epilogue
/// sees only one slice of a merged product at a time, so merging them would cost a kernel.
bool has_own_epilogue(Value end, const Consumers& consumers) {
  return std::ranges::all_of(consumers[end], [&](Value user) {
    if (user == nullptr) return true;
    if (ir::is_op(user, ScalarOp::cast)) return has_own_epilogue(user, consumers);
    const bool starts_norm =
        ir::is_op(user, ScalarOp::mul) && user->operands[0] == user->operands[1];
    return user->is<op::Pointwise>() && !starts_norm;
  });
}

bool same_step(Value a, Value b) {
  return a->op == b->op && std::ranges::equal(a->operands, b->operands, [](Value x, Value y) {
           return ir::known_uniform(x) == ir::known_uniform(y);
         });
}

bool can_merge(const Branch& a, const Branch& b) {
  const auto after_filters = [](Value w) { return std::span(w->shape).subspan(1); };
  const auto before_channels = [](Value y) { return std::span(y->shape).first(y->rank() - 1); };
  return a.product->op == b.product->op && a.end->dtype == b.end->dtype &&
         (a.scale == nullptr) == (b.scale == nullptr) &&
         std::ranges::equal(after_filters(a.product->operands[1]),
                            after_filters(b.product->operands[1])) &&
         std::ranges::equal(before_channels(a.product), before_channels(b.product)) &&
         std::ranges::equal(a.steps, b.steps, same_step) &&
         packed_bits(a.product->operands[1]) == packed_bits(b.product->operands[1]);
}

/// Tiny results stay in float32, which they would not beside ordinary ones.
bool is_mergeable(Value node, const Target& target) {
  const auto* conv = node->as<op::Conv>();
  const bool is_plain =
      conv != nullptr ? conv->groups == 1 : node->is<op::MatMul>() && node->rank() == 2;
  return is_plain && node->reads_inputs && node->operands[1]->is_fixed() &&
         node->shape.back().constant() % target.channel_multiple == 0 &&
         !derives_from_tiny_constant(node->operands[1]);
}

/// A merged product has the origin of the first, and so could not keep what was asked of each.
bool is_pinned(const Branch& branch, const Precisions& precisions) {
  return precisions.pinned(branch.product->origin) != NodePrecision() ||
         precisions.pinned(branch.end->origin) != NodePrecision();
}

std::vector<std::vector<Branch>> find_families(const Graph& graph, const PassOptions& options) {
  const std::vector<Value> nodes = graph.live_nodes();
  Consumers consumers(graph);
  for (const Port& output : graph.outputs) consumers[output.value].push_back(nullptr);
  for (const Value node : nodes) {
    for (const Value operand : node->operands) consumers[operand].push_back(node);
  }
  std::vector<std::vector<Branch>> families;
  ir::NodeMap<std::vector<size_t>> families_of(graph);
  for (const Value node : nodes) {
    if (!is_mergeable(node, options.target)) continue;
    Branch branch = follow(node, consumers);
    if (branch.steps.empty() && has_own_epilogue(branch.end, consumers)) continue;
    if (is_pinned(branch, options.precision)) continue;
    std::vector<size_t>& known = families_of[node->operands[0]];
    auto match =
        std::ranges::find_if(known, [&](size_t i) { return can_merge(families[i][0], branch); });
    if (match == known.end()) {
      match = known.insert(match, families.size());
      families.emplace_back();
    }
    families[*match].push_back(std::move(branch));
  }
  std::erase_if(families, [](const auto& family) { return family.size() < 2; });
  return families;
}

Value merge(const std::vector<Branch>& family, Value input) {
  const Value first = family[0].product;
  std::vector<Value> products;
  std::vector<Value> weights;
  std::vector<Value> scales;
  std::vector<Value> biases;
  for (const Branch& branch : family) {
    products.push_back(branch.product);
    weights.push_back(branch.product->operands[1]);
    scales.push_back(branch.scale);
    biases.push_back(branch.bias != nullptr ? branch.bias
                                            : ir::full(*first->graph, first->dtype,
                                                       {branch.product->shape.back()}, 0.0));
  }
  const OriginPtr own = first->graph->origin;
  credit(*first->graph, products);
  const Value w = ir::concat(weights, 0);
  Shape shape = first->shape;
  shape.back() = w->shape[0];
  const auto* conv = first->as<op::Conv>();
  Value merged =
      conv != nullptr ? ir::conv(input, w, *conv, shape) : ir::matmul_transposed(input, w);
  if (scales[0] != nullptr) merged = ir::mul(merged, ir::concat(scales, 0));
  if (std::ranges::any_of(family, &Branch::bias)) merged = ir::add(merged, ir::concat(biases, 0));
  merged = ir::cast(merged, family[0].end->dtype);
  for (const Value step : family[0].steps) {
    std::vector<Value> operands;
    for (const Value operand : step->operands) {
      const auto uniform = ir::known_uniform(operand);
      operands.push_back(uniform ? ir::full(*first->graph, operand->dtype, shape, *uniform)
                                 : merged);
    }
    merged = ir::rebuild(step, operands);
  }
  first->graph->origin = own;
  return merged;
}

}  // namespace

void merge_siblings(Graph& graph, const PassOptions& options) {
  const auto families = find_families(graph, options);
  struct Share {
    size_t family = 0;
    Expr first_channel;
  };
  std::unordered_map<Value, size_t> family_led_by;
  std::unordered_map<Value, Share> shares;
  for (size_t i = 0; i < families.size(); ++i) {
    family_led_by[families[i][0].product] = i;
    Expr channel;
    for (const Branch& branch : families[i]) {
      shares[branch.end] = {i, channel};
      channel = channel + branch.product->shape.back();
    }
  }

  std::vector<Value> merged(families.size());
  rewrite(graph, [&](const Site& site) -> Value {
    if (const auto led = family_led_by.find(site.original); led != family_led_by.end()) {
      merged[led->second] = merge(families[led->second], site.node->operands[0]);
    }
    const auto share = shares.find(site.original);
    if (share == shares.end()) return nullptr;
    return ir::slice(merged[share->second.family], site.node->rank() - 1,
                     share->second.first_channel, site.node->shape.back());
  });
}

}  // namespace quench::passes
