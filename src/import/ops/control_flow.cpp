#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "import/cases.h"
#include "import/formulas.h"
#include "import/loops.h"
#include "import/operators.h"
#include "import/packed_sequence.h"
#include "ir/query.h"

namespace quench::importer {
namespace {

Value as_condition(Value x) { return reshape(cast(x, DType::boolean), {}); }

/// 0 or 1.
Expr truth_of(const OnnxNode& node, Value condition) {
  return node.flow().measure(as_condition(condition), {{0, 1}, 1});
}

Items run_branch(const OnnxNode& node, bool condition) {
  return node.run(node.subgraph(condition ? "then_branch" : "else_branch"), {});
}

/// A branch that sizes choose may make no sense for the sizes that the model is given.
Side record_branch(const OnnxNode& node, bool condition, bool may_fail) {
  const auto import = [&] { return packed(node.graph(), run_branch(node, condition)); };
  return record_side(node.flow(), import, may_fail);
}

int total_rank(const Side& side) {
  int total = 0;
  for (const Value result : side.block.results) total += result->rank();
  return total;
}

/// Whether the block is safe and cheap to compute when it is not wanted.
bool is_light(const ControlFlow& flow, const Block& block) {
  if (!block.actions.empty() || !std::ranges::all_of(block.requirements, &Requirement::assumed)) {
    return false;
  }
  std::unordered_set<Value> seen;
  std::vector<Value> pending = block.results;
  while (!pending.empty()) {
    const Value node = pending.back();
    pending.pop_back();
    if (flow.block_of(node) != block.id || !seen.insert(node).second) continue;
    if (is_product(node) || node->is<op::Sort>() || node->is<op::Nms>()) return false;
    pending.insert(pending.end(), node->operands.begin(), node->operands.end());
  }
  return true;
}

/// Computing both sides keeps the model in one segment, so that the host need not wait.
std::vector<Value> results_of_either(const OnnxNode& node, Block yes, Block no) {
  ControlFlow& flow = node.flow();
  if (!is_light(flow, yes) || !is_light(flow, no) ||
      !std::ranges::equal(yes.results, no.results, {}, &Node::shape, &Node::shape)) {
    const Expr condition = truth_of(node, node.input(0));
    return flow.branch(condition, std::move(yes), std::move(no));
  }
  const Value condition = as_condition(node.input(0));
  for (Value& codes : yes.faults) codes = faults_if(condition, codes);
  for (Value& codes : no.faults) codes = faults_if(inverted(condition), codes);
  std::vector<Value> results = flow.adopt(std::move(yes));
  const std::vector<Value> others = flow.adopt(std::move(no));
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = select(condition, results[i], others[i]);
  }
  return results;
}

Outputs if_node(const OnnxNode& node) {
  Graph& graph = node.graph();
  const std::optional<Expr> known = node.flow().known(as_condition(node.input(0)));
  if (known && graph.assume_equal(*known, known->hint())) {
    return run_branch(node, known->hint() != 0);
  }
  Side yes = record_branch(node, true, known.has_value());
  Side no = record_branch(node, false, known && !yes.problem);
  if (!yes.problem && !no.problem && std::ranges::equal(yes.outputs, no.outputs, are_alike)) {
    widen_forms(yes.outputs, no.outputs);
    return with_tensors(yes.outputs,
                        results_of_either(node, std::move(yes.block), std::move(no.block)));
  }
  // A side of lower rank is usually a squeeze of the other.
  const bool usual = known ? known->hint() != 0 : total_rank(yes) > total_rank(no);
  return join(node.flow(), truth_of(node, node.input(0)), std::move(yes), std::move(no), usual);
}

/// The body's outputs are the next state, then one trip's layers.
ItemTrip split_outputs(const Items& outputs, size_t state_count) {
  if (outputs.size() < state_count) {
    fail("the body must give a new value for each of the {} that it carries", state_count);
  }
  const auto first_layer = outputs.begin() + static_cast<ptrdiff_t>(state_count);
  return {{outputs.begin(), first_layer}, {first_layer, outputs.end()}};
}

Outputs loop(const OnnxNode& node) {
  Graph& graph = node.graph();
  if (node.items().size() < 2) {
    fail("it needs a trip count and a condition, though they may be empty");
  }
  Expr limit = largest_size;
  if (node.has_input(0)) {
    limit = min(node.flow().measure(node.scalar_input(0), {.saturates = true}), limit);
  }
  // A first condition that data decides goes with the loop, so that the host need not read it.
  Value enters = node.has_input(1) ? as_condition(node.input(1)) : nullptr;
  if (enters != nullptr && (!enters->reads_inputs || node.flow().known(enters))) {
    limit = limit * truth_of(node, std::exchange(enters, nullptr));
  }
  // A trip is made only if its condition holds.
  const Value holds =
      full(graph, DType::boolean, node.has_input(1) ? node.input(1)->shape : Shape(), int64_t{1});
  const auto body = [&](const Expr& trip, const Items& state) {
    Items arguments = {size_value(graph, trip), holds};
    arguments.insert(arguments.end(), state.begin(), state.end());
    ItemTrip next =
        split_outputs(node.run(node.subgraph("body"), arguments, trip), 1 + state.size());
    if (node.has_input(1)) {
      const auto as_scalar = [](const Items& x) { return Items{as_condition(x[0].as_tensor())}; };
      next.goes_on = truth_of(node, merge_cases(node.flow(), {next.state[0]}, as_scalar)[0].tensor);
    }
    if (!node.has_input(0) && next.goes_on == 1 && !trip.is_constant()) {
      fail("the loop would never end: it has no trip count, and its condition always holds");
    }
    next.state.erase(next.state.begin());
    return next;
  };
  return repeat(node.flow(), limit, {node.items().begin() + 2, node.items().end()}, body, enters);
}

int scanned_count(const OnnxNode& node, ptrdiff_t inputs) {
  const int64_t count = node.integer("num_scan_inputs");
  if (count < 1 || count > inputs) fail("it cannot scan {} of its {} inputs", count, inputs);
  return static_cast<int>(count);
}

/// `inputs` are the state, then tensors with time on their first axis.
Items scan_over(const OnnxNode& node, const Items& inputs, const Dims& backwards) {
  const auto first_scanned = inputs.end() - std::ssize(backwards);
  const Expr length = first_scanned->as_tensor()->shape[0];
  std::vector<Value> scanned;
  for (const int64_t is_backwards : backwards) {
    const Value x = first_scanned[std::ssize(scanned)].as_tensor();
    node.graph().require_equal(x->shape[0], length, "the scanned inputs must be equally long");
    scanned.push_back(is_backwards != 0 ? flip(x, 0) : x);
  }
  const auto body = [&](const Expr& time, const Items& state) {
    Items arguments = state;
    for (const Value x : scanned) arguments.emplace_back(pick(x, 0, time));
    return split_outputs(node.run(node.subgraph("body"), arguments, time), state.size());
  };
  return repeat(node.flow(), length, {inputs.begin(), first_scanned}, body);
}

/// In operator set 8, all tensors have a batch axis first, and each item may have its own length.
Outputs batched_scan(const OnnxNode& node) {
  const int count = scanned_count(node, std::ssize(node.items()) - 1);
  const int states = static_cast<int>(node.items().size()) - 1 - count;
  const Shape& whole = node.input(1 + states, 2)->shape;
  const auto body = [&](const Expr& item, const Items& /*state*/) {
    const Expr length =
        node.has_input(0) ? node.flow().measure(
                                pick(with_shape(node.input(0), {whole[0]}, "the lengths"), 0, item),
                                Expectation::up_to(whole[1]))
                          : whole[1];
    Items inputs;
    for (int i = 0; i < states + count; ++i) {
      const Value x = node.input(1 + i, i < states ? 1 : 2);
      node.graph().require_equal(x->shape[0], whole[0], "the batch sizes must be equal");
      if (i >= states) node.graph().require_at_least(x->shape[1], length, "a length is too great");
      inputs.emplace_back(i < states ? pick(x, 0, item) : slice(pick(x, 0, item), 0, 0, length));
    }
    Items outputs = scan_over(node, inputs, node.integers("directions", count, 0));
    for (size_t i = states; i < outputs.size(); ++i) {
      Shape after(outputs[i].as_tensor()->rank());
      after[0] = whole[1] - length;
      outputs[i].tensor = pad(outputs[i].tensor, Shape(after.size()), after);
    }
    return ItemTrip{{}, outputs};
  };
  return repeat(node.flow(), whole[0], {}, body);
}

Outputs scan_node(const OnnxNode& node) {
  if (node.opset() < 9) return batched_scan(node);
  Items inputs = node.items();
  const int count = scanned_count(node, std::ssize(inputs));
  const int states = static_cast<int>(inputs.size()) - count;
  const Dims input_axes = node.integers("scan_input_axes", count, 0);
  for (int i = 0; i < count; ++i) {
    const Value x = node.input(states + i);
    inputs[states + i] = move_axis(x, resolve_axis(input_axes[i], x->rank()), 0);
  }
  Items outputs = scan_over(node, inputs, node.integers("scan_input_directions", count, 0));

  const int stacks = static_cast<int>(outputs.size()) - states;
  const Dims axes = node.integers("scan_output_axes", stacks, 0);
  const Dims backwards = node.integers("scan_output_directions", stacks, 0);
  for (int i = 0; i < stacks; ++i) {
    outputs[states + i] = for_each_case(node.flow(), {outputs[states + i]}, [&](Items stack) {
      Value& y = stack[0].tensor;
      y = move_axis(backwards[i] != 0 ? flip(y, 0) : y, 0, resolve_axis(axes[i], y->rank()));
      return stack;
    })[0];
  }
  return outputs;
}

}  // namespace

Operators control_flow_operators() {
  return {{"If", if_node}, {"Loop", loop}, {"Scan", scan_node}};
}

}  // namespace quench::importer
