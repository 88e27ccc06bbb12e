// A short transform is a matrix product. A long one is several in turn (Cooley and Tukey), or if
// its length is dynamic or has a large prime factor, a convolution by those (Bluestein).

#include "import/ops/fourier.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>

#include "base/error.h"
#include "import/formulas.h"

namespace quench::importer {
namespace {

constexpr int64_t longest_matrix = 128;
/// Where a product's arithmetic costs about as much as the copy before it.
constexpr double usual_radix = 32;

/// cos(2 pi * part / whole). Whole turns are dropped exactly.
Value cosine_of_turns(Value part, const Expr& whole, DType dtype) {
  const Value period = size_value(*part->graph, max(whole, 1));
  const Value phase = cast(apply(ScalarOp::rem, {part, period}), DType::f64);
  return cast(cos(mul(div(phase, cast(period, DType::f64)), 2 * std::numbers::pi)), dtype);
}

/// [.., 2, 2]: the matrices that turn a complex number by `part` / `whole` of a circle.
Value rotations(Value part, const Expr& whole, DType dtype) {
  // Every element is a cosine: a quarter turn makes the sines.
  const Index at = variables_over({2, 2});
  const Value quarters = iota(*part->graph, {2, 2}, (at[1] - at[0]) * whole);
  const Value spread = reshape(part, joined({part->shape, {1, 1}}));
  return cosine_of_turns(add(mul(spread, 4), quarters), whole * 4, dtype);
}

/// [rows, columns]: each row's number times each column's, negated for a forward transform.
Value exponents(Graph& graph, const Expr& rows, const Expr& columns, bool inverse) {
  return mul(unsqueeze(mul(count_up(graph, rows), inverse ? 1 : -1), 1), count_up(graph, columns));
}

/// x[.., 1 or 2] times the complex numbers whose matrices are given.
Value multiplied(Value x, Value matrices) {
  const int last = x->rank() - 1;
  const auto term = [&](int part) {
    return mul(slice(x, last, part, 1), pick(matrices, matrices->rank() - 1, part));
  };
  return x->shape.back() == 1 ? term(0) : add(term(0), term(1));
}

/// The matrices of the complex numbers z[.., 2].
Value as_matrices(Value z) {
  const int last = z->rank() - 1;
  const Value signs = cast(constant(*z->graph, Tensor::of_floats({2, 2}, {1, -1, 1, 1})), z->dtype);
  const Shape shape = joined({z->shape, {2}});
  Index index = variables_over(shape);
  index[last] = mod(index[last] + index.back(), 2);
  index.pop_back();
  return mul(reindex(z, shape, index), signs);
}

Value by_matrix(Value x, const Expr& frequencies, const Expr& length, bool inverse) {
  const int axis = x->rank() - 2;
  const Expr& times = x->shape[axis];
  const Expr& parts = x->shape.back();
  const Value turns =
      rotations(exponents(*x->graph, frequencies, times, inverse), length, x->dtype);
  const Value matrix =
      reshape(move_axis(slice(turns, 3, 0, parts), 2, 1), {frequencies * 2, times * parts});
  return split_axis(matmul(merge_axes(x, axis, axis + 2), transpose(matrix, {1, 0})), axis,
                    {frequencies, 2});
}

/// The whole transform of x[.., times, 1 or 2], where the radices multiply to `times`.
Value by_stages(Value x, const Shape& radices, bool inverse) {
  const Expr& radix = radices[0];
  if (radices.size() == 1) return by_matrix(x, radix, radix, inverse);
  const int axis = x->rank() - 2;
  const Expr rest = product(part_of(radices, 1));
  const Value columns = move_axis(split_axis(x, axis, {radix, rest}), axis, axis + 1);
  const Value rows = move_axis(by_matrix(columns, radix, radix, inverse), axis, axis + 1);
  const Value twiddles =
      rotations(exponents(*x->graph, radix, rest, inverse), radix * rest, x->dtype);
  const Value y = by_stages(multiplied(rows, twiddles), part_of(radices, 1), inverse);
  return merge_axes(move_axis(y, axis, axis + 1), axis, axis + 2);
}

int stages_for(int64_t length) {
  return static_cast<int>(std::ceil(std::log(static_cast<double>(length)) / std::log(usual_radix)));
}

/// Factors of about equal size. There are none if a prime is too large for a matrix.
std::optional<Shape> radices_of(int64_t length) {
  Shape radices;
  while (length > longest_matrix) {
    const double ideal = std::pow(static_cast<double>(length), 1.0 / stages_for(length));
    const auto distance = [&](int64_t radix) {
      return std::abs(std::log(static_cast<double>(radix) / ideal));
    };
    int64_t best = 0;
    for (int64_t radix = 2; radix <= longest_matrix; ++radix) {
      if (length % radix == 0 && (best == 0 || distance(radix) < distance(best))) best = radix;
    }
    if (best == 0) return std::nullopt;
    radices.emplace_back(best);
    length /= best;
  }
  radices.emplace_back(length);
  return radices;
}

/// Radices whose product is at least `least`, and less than twice that.
Shape radices_covering(ControlFlow& flow, const Expr& least) {
  constexpr int most_dynamic_stages = 4;
  constexpr int64_t bits = 32;
  const bool is_fixed = least.is_constant();
  const int ideal = stages_for(std::max<int64_t>(least.range().max, 2));
  const int stages = is_fixed ? ideal : std::min(ideal, most_dynamic_stages);
  // The bits of the next power of two are shared out among the stages.
  Graph& graph = flow.graph;
  const Value powers = apply(ScalarOp::shift_left, {1, count_up(graph, bits)});
  const Value exponent = sum(cast(less(powers, size_value(graph, least)), DType::i64), {0}, false);
  Shape radices;
  for (int stage = 0; stage < stages; ++stage) {
    const Value radix = apply(ScalarOp::shift_left, {1, div(add(exponent, stage), stages)});
    radices.push_back(flow.measure(radix, {{1, int64_t{1} << (bits / most_dynamic_stages)}}));
  }
  return radices;
}

Value filled_to(Value x, const Expr& length) {
  Shape shape = x->shape;
  const int axis = x->rank() - 2;
  shape[axis] = length;
  const Index index = variables_over(shape);
  return reindex(x, shape, index, {x->shape[axis] - 1 - index[axis]});
}

/// As 2jk = j^2 + k^2 - (k - j)^2, the transform is a convolution with a chirp, between two
/// multiplications by the opposite one. The convolution may be of any greater length.
Value by_convolution(ControlFlow& flow, Value x, const Expr& frequencies, const Expr& length,
                     bool inverse) {
  Graph& graph = flow.graph;
  const int axis = x->rank() - 2;
  const Expr& times = x->shape[axis];
  const Shape radices = radices_covering(flow, times + frequencies - 1);
  const Expr size = product(radices);
  graph.require_at_least(size, max(frequencies, times), "the transform must be shorter than 2^31");
  const auto chirp = [&](Value positions, bool rises) {
    const Value squares = apply(ScalarOp::rem, {square(positions), size_value(graph, length * 2)});
    return rotations(rises ? squares : neg(squares), length * 2, x->dtype);
  };
  // Negative distances wrap around to the end.
  const Value places = count_up(graph, size);
  const Value distances = select(less(places, size_value(graph, frequencies)), places,
                                 sub(size_value(graph, size), places));
  const Value filter = div(by_stages(pick(chirp(distances, !inverse), 2, 0), radices, false),
                           size_value(graph, size, x->dtype));

  const Value signal = filled_to(multiplied(x, chirp(count_up(graph, times), inverse)), size);
  const Value spectrum = multiplied(by_stages(signal, radices, false), as_matrices(filter));
  return multiplied(slice(by_stages(spectrum, radices, true), axis, 0, frequencies),
                    chirp(count_up(graph, frequencies), inverse));
}

/// A real signal's first and middle terms are real. A rounding error there could turn their phase
/// by a whole circle.
Value with_real_ends(Value spectrum, const Expr& length) {
  Graph& graph = *spectrum->graph;
  const Value twice = mul(unsqueeze(count_up(graph, spectrum->shape[1]), 1), 2);
  const Value is_real = either(equal(twice, 0), equal(twice, size_value(graph, length)));
  return select(both(is_real, equal(count_up(graph, 2), 1)), 0, spectrum);
}

}  // namespace

Value fourier(ControlFlow& flow, Value x, const Expr& frequencies, const Expr& length,
              bool inverse) {
  const int axis = x->rank() - 2;
  const Expr& parts = x->shape.back();
  if (parts != 1 && parts != 2) {
    fail("the last axis must have the size 1 or 2, but it has {}", parts);
  }
  if (provably_less(largest_size, length)) fail("a length of {} is beyond 32 bits", length);
  x = slice(x, axis, 0, min(x->shape[axis], length));
  if (length.range().max <= longest_matrix) return by_matrix(x, frequencies, length, inverse);

  // One axis for all the batch keeps the stages' indices short.
  const Shape shape = joined({part_of(x->shape, 0, axis), {frequencies, 2}});
  x = merge_axes(x, 0, axis);
  const std::optional<Shape> radices =
      length.is_constant() ? radices_of(length.constant()) : std::nullopt;
  const Value y = radices
                      ? slice(by_stages(filled_to(x, length), *radices, inverse), 1, 0, frequencies)
                      : by_convolution(flow, x, frequencies, length, inverse);
  return reshape(x->shape.back() == 1 ? with_real_ends(y, length) : y, shape);
}

}  // namespace quench::importer
