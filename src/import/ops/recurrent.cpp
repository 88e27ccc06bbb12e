#include <algorithm>
#include <cctype>
#include <functional>

#include "base/error.h"
#include "import/formulas.h"
#include "import/indices.h"
#include "import/loops.h"
#include "import/operators.h"
#include "import/ops/activations.h"
#include "import/ops/quantization.h"

namespace quench::importer {
namespace {

using Activation = std::function<Value(Value)>;
/// The hidden state, then an LSTM's cell state. Each is [directions, batch, hidden].
using State = std::vector<Value>;

/// The attributes list only the parameters of the activations that have any.
class ActivationReader {
 public:
  explicit ActivationReader(const OnnxNode& node)
      : alphas_(node.reals("activation_alpha")), betas_(node.reals("activation_beta")) {}

  Activation next(std::string name) {
    std::ranges::transform(name, name.begin(),
                           [](unsigned char letter) { return std::tolower(letter); });
    if (name == "tanh") return tanh;
    if (name == "sigmoid") return sigmoid;
    if (name == "softsign") return softsign;
    if (name == "softplus") return softplus;
    if (name == "relu") return [](Value x) { return maximum(x, 0); };
    if (name == "elu") return [a = pop(alphas_, 1)](Value x) { return elu(x, a); };
    if (name == "leakyrelu") return [a = pop(alphas_, 0.01)](Value x) { return leaky_relu(x, a); };
    if (name == "thresholdedrelu")
      return [a = pop(alphas_, 1)](Value x) { return thresholded_relu(x, a); };
    const bool is_hard = name == "hardsigmoid";
    const double a = pop(alphas_, is_hard ? 0.2 : 1);
    const double b = pop(betas_, is_hard ? 0.5 : 0);
    if (is_hard) return [=](Value x) { return hard_sigmoid(x, a, b); };
    if (name == "affine") return [=](Value x) { return add(mul(x, a), b); };
    if (name == "scaledtanh") return [=](Value x) { return mul(tanh(mul(x, b)), a); };
    fail("there is no activation \"{}\"", name);
  }

 private:
  static double pop(std::vector<float>& values, double fallback) {
    if (values.empty()) return fallback;
    const double first = values.front();
    values.erase(values.begin());
    return first;
  }

  std::vector<float> alphas_;
  std::vector<float> betas_;
};

/// What DynamicQuantizeLSTM makes of the activations that it multiplies.
Value rounded_to_bytes(Value x, int kept_axes) {
  const auto [codes, scale, zero_point] = quantize_dynamically(x, kept_axes);
  return mul(sub(cast(codes, x->dtype), cast(zero_point, x->dtype)), scale);
}

/// DynamicQuantizeLSTM's W or R as LSTM's. Its scale and its zero point have an element for each
/// direction, or for each of its gates.
Value dequantized_gates(const OnnxNode& node, int i) {
  const auto parameter = [&](int position) {
    const Value given = node.input(position, 1);
    return cast(reshape(given, {given->shape[0], product(part_of(given->shape, 1)), 1}),
                DType::f32);
  };
  const Value codes = cast(move_axis(node.input_of_rank(i, 3), 1, 2), DType::f32);
  return mul(sub(codes, parameter(2 * i + 7)), parameter(2 * i + 6));
}

/// A recurrent layer. Its directions take their steps together, as one batch of products.
struct Cell {
  const OnnxNode& node;
  bool is_reversed;  ///< Whether its only direction is backwards. A second always is.
  Value inputs;      ///< Their part of every gate: [directions, time, batch, gates].
  Value weights;     ///< For the hidden state: [directions, gates, hidden].
  Value bias;        ///< Likewise: [directions, 1, gates].
  std::vector<std::vector<Activation>> activations;  ///< For each direction, unless they agree.
  bool is_quantized;

  Expr hidden() const { return weights->shape[2]; }
  Value recurrence(Value h) const {
    return add(matmul_transposed(is_quantized ? rounded_to_bytes(h, 1) : h, weights), bias);
  }
  Value gate(Value all, int i, int axis = 2) const {
    return slice(all, axis, hidden() * i, hidden());
  }
  Value activate_unclipped(int i, Value x) const {
    if (activations.size() == 1) return activations[0][i](x);
    return stack({activations[0][i](pick(x, 0, 0)), activations[1][i](pick(x, 0, 1))}, 0);
  }
  Value activate(int i, Value x) const {
    const bool clips = node.has("clip");
    return activate_unclipped(i, clips ? clamp(x, -node.real("clip"), node.real("clip")) : x);
  }
  /// The position in the sequence that a direction has reached. It may be a variable.
  Expr time_of(const Expr& direction, const Expr& trip) const {
    const Expr backwards = is_reversed ? Expr(1) : direction;
    return trip + backwards * (inputs->shape[1] - 1 - 2 * trip);
  }
};

// In each step, `x` is the input's part of every gate.

State plain_step(const Cell& cell, Value x, const State& state) {
  return {cell.activate(0, add(x, cell.recurrence(state[0])))};
}

State gru_step(const Cell& cell, Value x, const State& state) {
  const Value h = state[0];
  const Value from_state = cell.recurrence(h);
  const Value update = cell.activate(0, cell.gate(add(x, from_state), 0));
  const Value reset = cell.activate(0, cell.gate(add(x, from_state), 1));
  const Value memory = cell.node.flag("linear_before_reset")
                           ? mul(reset, cell.gate(from_state, 2))
                           : add(matmul_transposed(mul(reset, h), cell.gate(cell.weights, 2, 1)),
                                 cell.gate(cell.bias, 2));
  const Value candidate = cell.activate(1, add(cell.gate(x, 2), memory));
  return {add(mul(sub(1, update), candidate), mul(update, h))};
}

State lstm_step(const Cell& cell, Value x, const State& state) {
  const Value gates = add(x, cell.recurrence(state[0]));
  const auto opened = [&](int i, Value c) {
    if (!cell.node.has_input(7)) return cell.activate(0, cell.gate(gates, i));
    const Value peepholes =
        reshape(cell.node.input(7), {cell.weights->shape[0], 1, 3 * cell.hidden()});
    return cell.activate(0, add(cell.gate(gates, i), mul(c, cell.gate(peepholes, i))));
  };
  const Value input = opened(0, state[1]);
  const Value forget = cell.node.flag("input_forget") ? sub(1, input) : opened(2, state[1]);
  const Value c = add(mul(forget, state[1]), mul(input, cell.activate(1, cell.gate(gates, 3))));
  return {mul(opened(1, c), cell.activate_unclipped(2, c)), c};
}

struct Kind {
  State (*step)(const Cell&, Value, const State&);
  int gates;
  int states;
  std::vector<std::string> activations;
  bool is_quantized = false;
};

/// The state after one more step, and the output for that step.
ControlFlow::Trip advance(const Kind& kind, const Cell& cell, const Expr& trip, State state) {
  Graph& graph = cell.node.graph();
  const Shape shape = {state[0]->shape[0], state[0]->shape[1], cell.inputs->shape[3]};
  const Index at = variables_over(shape);
  const Expr time = cell.time_of(at[0], trip);
  const State next =
      kind.step(cell, reindex(cell.inputs, shape, {at[0], time, at[1], at[2]}), state);
  if (!cell.node.has_input(4)) return {next, {next[0]}};

  // After the end of its own sequence, an item of the batch keeps its state and gives zeros.
  const Value lengths = with_shape(cell.node.input(4), {shape[1]}, "the lengths");
  const Value is_active =
      less(iota(graph, {shape[0], 1, 1}, time), along(cast(lengths, DType::i64), 1, 3));
  for (size_t i = 0; i < state.size(); ++i) state[i] = select(is_active, next[i], state[i]);
  return {state, {select(is_active, next[0], 0)}};
}

std::vector<std::vector<Activation>> activations_of(const OnnxNode& node, const Kind& kind,
                                                    int directions) {
  std::vector<std::string> names = node.texts("activations");
  const size_t each = kind.activations.size();
  while (names.size() < directions * each) names.push_back(kind.activations[names.size() % each]);
  const bool agree =
      !node.has("activation_alpha") && !node.has("activation_beta") &&
      std::equal(names.begin() + std::ssize(kind.activations), names.end(), names.begin());
  ActivationReader reader(node);
  std::vector<std::vector<Activation>> activations(agree ? 1 : directions);
  for (size_t i = 0; i < activations.size() * each; ++i) {
    activations[i / each].push_back(reader.next(names[i]));
  }
  return activations;
}

Outputs recurrent_layer(const OnnxNode& node, const Kind& kind) {
  const std::string order = node.choice("direction", {"forward", "reverse", "bidirectional"});
  const int directions = order == "bidirectional" ? 2 : 1;
  const int batch_axis = node.flag("layout") ? 0 : 1;
  const auto weights = [&](int i) {
    return kind.is_quantized ? dequantized_gates(node, i) : node.input_of_rank(i, 3);
  };
  Value x = move_axis(node.input_of_rank(0, 3), batch_axis, 1);
  if (kind.is_quantized) x = rounded_to_bytes(x, 0);
  const Expr hidden = weights(2)->shape[2];
  const Expr width = hidden * kind.gates;
  if (node.has_input(4)) checked_between(node.flow(), node.input(4), 0, x->shape[0], "length");
  const auto input_or_zeros = [&](int i, const Shape& shape) {
    return node.has_input(i) ? with_shape(node.input(i), shape, fmt::format("input {}", i))
                             : full(node.graph(), x->dtype, shape, 0.0);
  };
  const Value input_weights = with_shape(weights(1), {directions, width, x->shape[2]}, "W");
  const Value state_weights = with_shape(weights(2), {directions, width, hidden}, "R");
  const Value biases = input_or_zeros(3, {directions, width * 2});
  Shape state_shape = {directions, hidden};
  state_shape.insert(state_shape.begin() + batch_axis, x->shape[1]);

  const std::vector<Value> bias = split(biases, 1, {width, width});
  const Value inputs =
      add(matmul_transposed(x, merge_axes(input_weights, 0, 2)), merge_axes(bias[0], 0, 2));
  const Cell cell = {node,
                     order == "reverse",
                     move_axis(split_axis(inputs, 2, {directions, width}), 2, 0),
                     state_weights,
                     unsqueeze(bias[1], 1),
                     activations_of(node, kind, directions),
                     kind.is_quantized};
  State first;
  for (int i = 0; i < kind.states; ++i) {
    first.push_back(move_axis(input_or_zeros(5 + i, state_shape), batch_axis, 1));
  }
  const ControlFlow::Trip last = iterate_in_bursts(
      node.flow(), x->shape[0], first,
      [&](const Expr& trip, const State& before) { return advance(kind, cell, trip, before); });

  const Value by_trip = last.layers[0];
  Index index = variables_over(by_trip->shape);
  index[0] = cell.time_of(index[1], index[0]);
  Items outputs = {move_axis(reindex(by_trip, by_trip->shape, index), 2, 2 * batch_axis)};
  for (const Value state : last.state) outputs.emplace_back(move_axis(state, 1, batch_axis));
  return outputs;
}

Outputs rnn(const OnnxNode& node) { return recurrent_layer(node, {plain_step, 1, 1, {"Tanh"}}); }
Outputs gru(const OnnxNode& node) {
  return recurrent_layer(node, {gru_step, 3, 1, {"Sigmoid", "Tanh"}});
}
Outputs lstm(const OnnxNode& node) {
  return recurrent_layer(node, {lstm_step, 4, 2, {"Sigmoid", "Tanh", "Tanh"}});
}
Outputs quantized_lstm(const OnnxNode& node) {
  return recurrent_layer(node, {lstm_step, 4, 2, {"Sigmoid", "Tanh", "Tanh"}, true});
}

}  // namespace

Operators recurrent_operators() {
  return {
      {"DynamicQuantizeLSTM", quantized_lstm, Types::as_given, microsoft},
      {"GRU", gru},
      {"LSTM", lstm},
      {"RNN", rnn},
  };
}

}  // namespace quench::importer
