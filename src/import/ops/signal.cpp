#include <memory>
#include <numbers>
#include <utility>

#include "base/error.h"
#include "import/formulas.h"
#include "import/narrow_types.h"
#include "import/operators.h"
#include "import/ops/float32.h"
#include "import/ops/fourier.h"

namespace quench::importer {
namespace {

constexpr double full_turn = 2 * std::numbers::pi;

/// The real signal whose spectrum starts with `x`: each inner term counts for its conjugate too.
Value real_inverse(ControlFlow& flow, Value x, const Expr& length) {
  const int axis = x->rank() - 2;
  x = slice(x, axis, 0, min(x->shape[axis], floor_div(length, 2) + 1));
  const Expr term = Expr::variable(0, x->shape[axis]);
  const Value copies =
      iota(*x->graph, {x->shape[axis]}, 1 + less_than(0, term) * less_than(term * 2, length));
  return slice(fourier(flow, mul(x, unsqueeze(cast(copies, x->dtype), 1)), length, length, true),
               axis + 1, 0, 1);
}

Value dft(const OnnxNode& node) {
  // Quiet bins are differences of loud samples, so fewer digits would bury them in noise.
  keep_float32(node.graph());
  const int rank = node.input(0, 2)->rank();
  const int axis = resolve_axis(
      node.has_input(2) ? node.known_integer(2) : node.integer("axis", node.opset() < 20 ? 1 : -2),
      rank);
  if (axis == rank - 1)
    fail("the last axis holds the real and imaginary parts, and cannot be transformed");
  const Value x = move_axis(node.input(0), axis, rank - 2);
  const bool inverse = node.flag("inverse");
  const bool one_sided = node.flag("onesided");
  const Expr& given = x->shape[rank - 2];
  const Expr length = node.has_input(1)      ? node.size(1)
                      : inverse && one_sided ? given * 2 - 2
                                             : given;
  node.graph().require_at_least(length, 1, "the length must be positive");
  Value y =
      inverse && one_sided
          ? real_inverse(node.flow(), x, length)
          : fourier(node.flow(), x, one_sided ? floor_div(length, 2) + 1 : length, length, inverse);
  if (inverse) y = div(y, size_value(node.graph(), length, y->dtype));
  return move_axis(y, rank - 2, axis);
}

Value stft(const OnnxNode& node) {
  Graph& graph = node.graph();
  keep_float32(graph);
  const Value x =
      node.input(0)->rank() == 2 ? unsqueeze(node.input(0), 2) : node.input_of_rank(0, 3);
  const Expr hop = node.size(1);
  const Expr length = node.has_input(3)   ? node.size(3)
                      : node.has_input(2) ? node.input(2)->size()
                                          : x->shape[1];
  graph.require_at_least(min(hop, length), 1, "the frames' step and length must be positive");
  graph.require_at_least(x->shape[1], length, "the signal must be as long as a frame");
  const Shape shape = {x->shape[0], floor_div(x->shape[1] - length, hop) + 1, length, x->shape[2]};
  const Index at = variables_over(shape);
  Value frames = reindex(x, shape, {at[0], at[1] * hop + at[2], at[3]});
  if (node.has_input(2))
    frames = mul(frames, unsqueeze(with_shape(node.input(2), {length}, "the window"), 1));
  return fourier(node.flow(), frames,
                 node.flag("onesided", true) ? floor_div(length, 2) + 1 : length, length, false);
}

/// a0 - a1 cos(t) + a2 cos(2t), over one turn.
Value cosine_window(const OnnxNode& node, double a0, double a1, double a2) {
  Graph& graph = node.graph();
  const Expr size = node.size(0);
  graph.require_at_least(size, 0, "the size may not be negative");
  const Value period = size_value(graph, node.flag("periodic", true) ? size : size - 1, DType::f64);
  const Value angle = mul(div(count_up(graph, size, DType::f64), period), full_turn);
  return encode(add(sub(a0, mul(cos(angle), a1)), mul(cos(mul(angle, 2)), a2)),
                node.dtype("output_datatype", DType::f32));
}

Value hann_window(const OnnxNode& node) { return cosine_window(node, 0.5, 0.5, 0); }
Value blackman_window(const OnnxNode& node) { return cosine_window(node, 0.42, 0.5, 0.08); }

Value hamming_window(const OnnxNode& node) {
  if (node.opset() < 29) return cosine_window(node, 25.0 / 46, 21.0 / 46, 0);
  return cosine_window(node, node.real("alpha", 0.54), node.real("beta", 0.46), 0);
}

/// Triangles whose corners are evenly spaced on the mel scale.
Value mel_weight_matrix(const OnnxNode& node) {
  Graph& graph = node.graph();
  const Expr bands = node.size(0);
  const Expr length = node.size(1);
  graph.require_at_least(min(bands, length), 0, "a size may not be negative");
  const auto real = [&](int i) { return cast(node.scalar_input(i), DType::f64); };
  const Value low = log1p(div(real(3), 700));
  const Value step = div(sub(log1p(div(real(4), 700)), low), add(real(0), 2));
  const Value hertz = mul(expm1(add(low, mul(count_up(graph, bands + 2, DType::f64), step))), 700);
  const Value corners = floor(div(mul(hertz, add(real(1), 1)), real(2)));
  const Value left = slice(corners, 0, 0, bands);
  const Value peak = slice(corners, 0, 1, bands);
  const Value right = slice(corners, 0, 2, bands);
  const Value bin = unsqueeze(count_up(graph, floor_div(length, 2) + 1, DType::f64), 1);
  const Value foot = select(less(bin, peak), left, right);
  const Value height = maximum(div(sub(bin, foot), sub(peak, foot)), 0);
  const Value is_outside = either(less(bin, left), less(right, bin));
  return encode(select(equal(bin, peak), 1, select(is_outside, 0, height)),
                node.dtype("output_datatype", DType::f32));
}

}  // namespace

Operators signal_operators() {
  return {
      {"BlackmanWindow", blackman_window},    {"DFT", dft, Types::widened},
      {"HammingWindow", hamming_window},      {"HannWindow", hann_window},
      {"MelWeightMatrix", mel_weight_matrix}, {"STFT", stft, Types::widened},
  };
}

}  // namespace quench::importer
