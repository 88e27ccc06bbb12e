#include <algorithm>

#include "base/error.h"
#include "import/formulas.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

/// 0 or 1, if the condition depends at most on sizes.
std::optional<Expr> known_condition(Value condition) {
  const std::optional<Shape> known =
      known_sizes(cast(reshape(cast(condition, DType::boolean), {}), DType::i64));
  return known ? std::optional(known->front()) : std::nullopt;
}

Items branch(const OnnxNode& node, bool condition) {
  return node.run(node.subgraph(condition ? "then_branch" : "else_branch"), {});
}

/// Computes both branches. Gives nothing unless their outputs are tensors of the same shapes.
std::optional<Items> select_from_both(const OnnxNode& node) {
  const Items yes = branch(node, true);
  const Items no = branch(node, false);
  if (yes.size() != no.size()) fail("the branches have {} and {} outputs", yes.size(), no.size());
  Items outputs;
  for (size_t i = 0; i < yes.size(); ++i) {
    const Value a = yes[i].tensor;
    const Value b = no[i].tensor;
    if (a == nullptr || b == nullptr || !std::ranges::equal(a->shape, b->shape, provably_equal))
      return std::nullopt;
    outputs.emplace_back(select(node.scalar_input(0), a, with_shape(b, a->shape, "an output")),
                         yes[i].dtype);
  }
  return outputs;
}

/// A branch that sizes choose may make sense only for those sizes, and must then leave no trace.
std::optional<Items> select_if_both_are_valid(const OnnxNode& node) {
  Graph& graph = node.graph();
  const OriginPtr origin = graph.origin;
  const size_t requirements = graph.requirements.size();
  std::optional<Items> outputs;
  try {
    outputs = select_from_both(node);
  } catch (const Error&) {
    graph.origin = origin;
  }
  if (graph.requirements.size() > requirements) outputs.reset();
  graph.requirements.resize(requirements);
  return outputs;
}

Outputs if_node(const OnnxNode& node) {
  const std::optional<Expr> condition = known_condition(node.input(0));
  if (!condition) {
    std::optional<Items> outputs = select_from_both(node);
    if (!outputs) fail_unknown(node.input(0), "as the branches' shapes differ, the condition");
    return *std::move(outputs);
  }
  const int64_t usual = condition->hint();
  if (!node.graph().assume_equal(*condition, usual)) {
    if (std::optional<Items> outputs = select_if_both_are_valid(node)) return *std::move(outputs);
    node.graph().require_equal(
        *condition, usual,
        "the sizes must choose the same branch as those that the engine was built for");
  }
  return branch(node, usual != 0);
}

/// Unrolls the body of a Loop or a Scan. Its outputs are the next state, then one step's results.
class Unrolled {
 public:
  Unrolled(const OnnxNode& node, Items state)
      : node_(node), body_(node.subgraph("body")), state_(std::move(state)) {
    if (body_.outputs.size() < state_.size())
      fail("the body must give a new value for each of the {} that it carries", state_.size());
    results_.resize(body_.outputs.size() - state_.size());
  }

  const Items& state() const { return state_; }
  size_t result_count() const { return results_.size(); }

  void step(const Items& arguments) {
    const Items outputs = node_.run(body_, arguments);
    std::copy_n(outputs.begin(), state_.size(), state_.begin());
    for (size_t i = 0; i < results_.size(); ++i)
      results_[i].push_back(outputs[state_.size() + i].as_tensor());
  }

  /// Result `i` of every step, along a new first axis. Without steps, `arguments` show its shape.
  Value stacked(size_t i, const Items& arguments) const {
    if (!results_[i].empty()) return stack(results_[i], 0);
    const Value one = node_.run(body_, arguments)[state_.size() + i].as_tensor();
    return full(node_.graph(), one->dtype, joined({{0}, one->shape}), 0.0);
  }

 private:
  const OnnxNode& node_;
  const onnx::Graph& body_;
  Items state_;
  std::vector<std::vector<Value>> results_;
};

bool decided(Value condition) {
  const std::optional<Expr> known = known_condition(condition);
  if (!known || !known->is_constant()) fail_unknown(condition, "the loop's condition");
  return known->constant() != 0;
}

Outputs loop(const OnnxNode& node) {
  Graph& graph = node.graph();
  if (node.items().size() < 2)
    fail("it needs a trip count and a condition, though they may be empty");
  Items state(node.items().begin() + 1, node.items().end());
  if (!node.has_input(1)) state[0] = scalar(graph, DType::boolean, int64_t{1});
  Unrolled body(node, std::move(state));
  const auto arguments = [&](int64_t trip) {
    Items items = body.state();
    items.insert(items.begin(), size_value(graph, trip));
    return items;
  };
  const int64_t limit =
      node.has_input(0) ? node.known_integer(0) : std::numeric_limits<int64_t>::max();
  for (int64_t trip = 0;
       trip < limit && (!node.has_input(1) || decided(body.state()[0].as_tensor())); ++trip) {
    steps_to_unroll(trip + 1, "the number of trips");
    body.step(arguments(trip));
  }
  Items outputs(body.state().begin() + 1, body.state().end());
  for (size_t i = 0; i < body.result_count(); ++i)
    outputs.emplace_back(body.stacked(i, arguments(0)));
  return outputs;
}

/// The scanned inputs, each with time first and running forwards.
std::vector<Value> scanned_inputs(const OnnxNode& node) {
  const int64_t count = node.integer("num_scan_inputs");
  if (count < 1 || count > std::ssize(node.items()))
    fail("it cannot scan {} of its {} inputs", count, node.items().size());
  const Dims axes = node.integers("scan_input_axes", static_cast<int>(count), 0);
  const Dims backwards = node.integers("scan_input_directions", static_cast<int>(count), 0);
  std::vector<Value> inputs;
  for (int i = 0; i < count; ++i) {
    Value x = node.input(static_cast<int>(std::ssize(node.items()) - count) + i);
    x = move_axis(x, resolve_axis(axes[i], x->rank()), 0);
    inputs.push_back(backwards[i] != 0 ? flip(x, 0) : x);
    node.graph().require_equal(x->shape[0], inputs[0]->shape[0],
                               "the scanned inputs must be equally long");
  }
  return inputs;
}

Outputs scan_node(const OnnxNode& node) {
  if (node.opset() < 9)
    fail("the batched Scan of operator set 8 is not supported. Convert the model to 9 or later");
  const std::vector<Value> scanned = scanned_inputs(node);
  Unrolled body(node, {node.items().begin(), node.items().end() - std::ssize(scanned)});
  const auto arguments = [&](int64_t time) {
    Items items = body.state();
    for (const Value x : scanned) items.emplace_back(pick(x, 0, time));
    return items;
  };
  const int64_t steps = steps_to_unroll(scanned[0]->shape[0], "the scanned length");
  for (int64_t time = 0; time < steps; ++time) body.step(arguments(time));

  const int count = static_cast<int>(body.result_count());
  const Dims axes = node.integers("scan_output_axes", count, 0);
  const Dims backwards = node.integers("scan_output_directions", count, 0);
  Items outputs = body.state();
  for (int i = 0; i < count; ++i) {
    const Value y = body.stacked(i, arguments(0));
    outputs.emplace_back(
        move_axis(backwards[i] != 0 ? flip(y, 0) : y, 0, resolve_axis(axes[i], y->rank())));
  }
  return outputs;
}

}  // namespace

Operators control_flow_operators() {
  return {{"If", if_node}, {"Loop", loop}, {"Scan", scan_node}};
}

}  // namespace quench::importer
