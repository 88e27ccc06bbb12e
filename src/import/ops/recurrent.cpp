#include <algorithm>
#include <cctype>
#include <functional>

#include "base/error.h"
#include "import/formulas.h"
#include "import/loops.h"
#include "import/operators.h"
#include "import/ops/activations.h"

namespace quench::importer {
namespace {

using Activation = std::function<Value(Value)>;
/// The hidden state, then an LSTM's cell state. Each is [batch, hidden].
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

/// One direction of a recurrent layer.
struct Cell {
  const OnnxNode& node;
  int direction;
  bool is_backwards;
  Value inputs;   ///< Their part of every gate: [time, batch, gates * hidden].
  Value weights;  ///< For the hidden state: [gates * hidden, hidden].
  Value bias;     ///< Likewise.
  std::vector<Activation> activations;

  Expr hidden() const { return weights->shape[1]; }
  Value recurrence(Value h) const { return add(matmul_transposed(h, weights), bias); }
  Value gate(Value all, int i, int axis = 1) const {
    return slice(all, axis, hidden() * i, hidden());
  }
  Value activate(int i, Value x) const {
    return activations[i](node.has("clip") ? clamp(x, -node.real("clip"), node.real("clip")) : x);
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
                           : add(matmul_transposed(mul(reset, h), cell.gate(cell.weights, 2, 0)),
                                 cell.gate(cell.bias, 2, 0));
  const Value candidate = cell.activate(1, add(cell.gate(x, 2), memory));
  return {add(mul(sub(1, update), candidate), mul(update, h))};
}

State lstm_step(const Cell& cell, Value x, const State& state) {
  const Value gates = add(x, cell.recurrence(state[0]));
  const auto opened = [&](int i, Value c) {
    if (!cell.node.has_input(7)) return cell.activate(0, cell.gate(gates, i));
    const Value peepholes =
        reshape(cell.node.input(7), {cell.node.input(1)->shape[0], 3, cell.hidden()});
    return cell.activate(
        0, add(cell.gate(gates, i), mul(c, pick(pick(peepholes, 0, cell.direction), 0, i))));
  };
  const Value input = opened(0, state[1]);
  const Value forget = cell.node.flag("input_forget") ? sub(1, input) : opened(2, state[1]);
  const Value c = add(mul(forget, state[1]), mul(input, cell.activate(1, cell.gate(gates, 3))));
  return {mul(opened(1, c), cell.activations[2](c)), c};
}

struct Kind {
  State (*step)(const Cell&, Value, const State&);
  int gates;
  int states;
  std::vector<std::string> activations;
};

/// The state of a direction after one more step, then its output for that step.
State advance(const Kind& kind, const Cell& cell, const Expr& trip, State state) {
  Graph& graph = cell.node.graph();
  const Expr time = cell.is_backwards ? cell.inputs->shape[0] - 1 - trip : trip;
  const State next = kind.step(cell, pick(cell.inputs, 0, time), state);
  // After the end of its own sequence, an item of the batch keeps its state and gives zeros.
  Value is_active = scalar(graph, DType::boolean, int64_t{1});
  if (cell.node.has_input(4)) {
    const Value lengths = with_shape(cell.node.input(4), {state[0]->shape[0]}, "the lengths");
    is_active = less(size_value(graph, time, lengths->dtype), along(lengths, 0, 2));
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] = select(is_active, next[i], state[i]);
  state.push_back(select(is_active, next[0], 0));
  return state;
}

/// The directions share one loop. `state` has that of each in turn.
Flow::Trip run_cells(const Kind& kind, const std::vector<Cell>& cells, const State& state) {
  const auto body = [&](const Expr& trip, const State& before) {
    Flow::Trip after;
    for (const Cell& cell : cells) {
      const auto own = before.begin() + cell.direction * kind.states;
      const State next = advance(kind, cell, trip, {own, own + kind.states});
      after.state.insert(after.state.end(), next.begin(), next.end() - 1);
      after.layers.push_back(next.back());
    }
    return after;
  };
  return iterate(cells[0].node.flow(), cells[0].inputs->shape[0], state, body);
}

Outputs recurrent_layer(const OnnxNode& node, const Kind& kind) {
  const std::string order = node.choice("direction", {"forward", "reverse", "bidirectional"});
  const int directions = order == "bidirectional" ? 2 : 1;
  const int batch_axis = node.flag("layout") ? 0 : 1;
  const Value x = move_axis(node.input_of_rank(0, 3), batch_axis, 1);
  const Expr hidden = node.input_of_rank(2, 3)->shape[2];
  const Expr width = hidden * kind.gates;
  const auto input_or_zeros = [&](int i, const Shape& shape) {
    return node.has_input(i) ? with_shape(node.input(i), shape, fmt::format("input {}", i))
                             : full(node.graph(), x->dtype, shape, 0.0);
  };
  const Value input_weights = with_shape(node.input(1), {directions, width, x->shape[2]}, "W");
  const Value state_weights = with_shape(node.input(2), {directions, width, hidden}, "R");
  const Value biases = input_or_zeros(3, {directions, width * 2});
  Shape state_shape = {directions, hidden};
  state_shape.insert(state_shape.begin() + batch_axis, x->shape[1]);

  const std::vector<std::string> names = node.texts("activations");
  ActivationReader reader(node);
  std::vector<Cell> cells;
  State first;
  for (int direction = 0; direction < directions; ++direction) {
    const std::vector<Value> bias = split(pick(biases, 0, direction), 0, {width, width});
    const Value inputs = add(matmul_transposed(x, pick(input_weights, 0, direction)), bias[0]);
    Cell cell{node,
              direction,
              order == "reverse" || direction == 1,
              inputs,
              pick(state_weights, 0, direction),
              bias[1],
              {}};
    for (size_t i = 0; i < kind.activations.size(); ++i) {
      const size_t listed = direction * kind.activations.size() + i;
      cell.activations.push_back(
          reader.next(listed < names.size() ? names[listed] : kind.activations[i]));
    }
    cells.push_back(std::move(cell));
    for (int i = 0; i < kind.states; ++i) {
      first.push_back(pick(input_or_zeros(5 + i, state_shape), 1 - batch_axis, direction));
    }
  }

  Flow::Trip last = run_cells(kind, cells, first);
  if (cells.back().is_backwards) last.layers.back() = flip(last.layers.back(), 0);
  Items outputs = {move_axis(stack(last.layers, 1), 2, 2 * batch_axis)};
  for (int i = 0; i < kind.states; ++i) {
    State of_each;
    for (const Cell& cell : cells) of_each.push_back(last.state[cell.direction * kind.states + i]);
    outputs.emplace_back(stack(of_each, 1 - batch_axis));
  }
  return outputs;
}

Outputs rnn(const OnnxNode& node) { return recurrent_layer(node, {plain_step, 1, 1, {"Tanh"}}); }
Outputs gru(const OnnxNode& node) {
  return recurrent_layer(node, {gru_step, 3, 1, {"Sigmoid", "Tanh"}});
}
Outputs lstm(const OnnxNode& node) {
  return recurrent_layer(node, {lstm_step, 4, 2, {"Sigmoid", "Tanh", "Tanh"}});
}

}  // namespace

Operators recurrent_operators() { return {{"GRU", gru}, {"LSTM", lstm}, {"RNN", rnn}}; }

}  // namespace quench::importer
