#include "import/ops/integer_products.h"

#include <algorithm>
#include <array>
#include <functional>

#include "import/formulas.h"
#include "import/ops/float32.h"
#include "import/ops/window.h"
#include "ir/query.h"

namespace quench::importer {
namespace {

/// Each part of a fixed inner axis is a product of its own.
constexpr int64_t most_parts = 64;

Value centred(const Codes& codes, DType dtype) {
  const Value x = cast(codes.values, dtype);
  return codes.zero_point == nullptr ? x : sub(x, cast(codes.zero_point, dtype));
}

/// For the products that are not cut into parts. That of integers is a plain reduction.
Value centred(const Codes& codes) {
  return centred(codes, is_float(codes.values->dtype) ? DType::f32 : DType::i32);
}

bool are_bytes(const Codes& codes) {
  const DType dtype = codes.values->dtype;
  return (dtype == DType::i8 || dtype == DType::u8) &&
         (codes.zero_point == nullptr || codes.zero_point->dtype == dtype);
}

/// Whether the bytes, less their zero point, are signed bytes.
bool are_symmetric(const Codes& codes) {
  const double middle = codes.values->dtype == DType::u8 ? 128 : 0;
  if (codes.zero_point == nullptr) return middle == 0;
  const std::optional<Scalar> zero_point = known_uniform(codes.zero_point);
  return zero_point && to_double(*zero_point) == middle;
}

/// How many terms float32 adds exactly. The first factor counts as 255 whatever its zero point,
/// since an INT8 engine may shift it to unsigned bytes.
int64_t exact_terms(const Codes& a, const Codes& b) {
  if (!are_bytes(a) || !are_bytes(b)) return 0;
  return (int64_t{1} << 24) / (255 * (are_symmetric(b) ? 128 : 255));
}

/// Two rewrites would round the weights. An INT8 engine quantizes those that are no signed bytes,
/// unless the input's zero point is dynamic. After an upsampling, several are added up in half.
void keep_weights_whole(const Codes& a, const Codes& b) {
  const bool is_dynamic = a.zero_point != nullptr && a.zero_point->reads_inputs;
  const bool may_round = (!are_symmetric(b) && !is_dynamic) || repeats(a.values);
  if (b.values->is_fixed() && may_round) keep_float32(*a.values->graph);
}

/// The length, at most `longest`, that cuts an axis into the fewest and most even parts.
int64_t part_length(int64_t length, int64_t longest) {
  constexpr int64_t alignment = 16;  // Tensor cores need no padding then.
  const int64_t unit = length > longest && longest >= alignment ? alignment : 1;
  const Expr count = ceil_div(length, longest / unit * unit);
  return ceil_div(length, count * unit).constant() * unit;
}

using Part = std::function<Value(int64_t start, int64_t count)>;

Value sum_in_steps(int64_t length, int64_t step, const Part& part) {
  Value total = nullptr;
  for (int64_t start = 0; start < length; start += step) {
    const Value sums = cast(part(start, std::min(step, length - start)), DType::i32);
    total = total == nullptr ? sums : add(total, sums);
  }
  return total;
}

/// The sum over an axis, in parts of at most `longest`. Null if the axis is dynamic, or takes too
/// many.
Value sum_of_parts(const Expr& size, int64_t longest, const Part& part) {
  if (!size.is_constant() || size == 0 || longest == 0) return nullptr;
  const int64_t step = part_length(size.constant(), longest);
  return size.constant() > step * most_parts ? nullptr : sum_in_steps(size.constant(), step, part);
}

/// a[.., m, k] times b[.., n, k], with the parts as a batch. So there may be any number of them.
Value sum_of_batched_parts(Value a, Value b, int64_t longest) {
  const Expr depth = a->shape.back();
  const Expr step = at_most(*a->graph, depth, longest);
  if (step == depth) return cast(matmul_transposed(a, b), DType::i32);
  const auto in_parts = [&](Value x) {
    const int rows = x->rank() - 2;
    const Shape shape =
        joined({part_of(x->shape, 0, rows), {ceil_div(depth, longest), x->shape[rows], step}});
    const Index at = variables_over(shape);
    const Expr term = at[rows] * longest + at.back();
    return reindex(x, shape, joined({part_of(at, 0, rows), {at[rows + 1], term}}),
                   {depth - 1 - term});
  };
  const Value sums = cast(matmul_transposed(in_parts(a), in_parts(b)), DType::i32);
  return sum(sums, {sums->rank() - 3}, false);
}

/// The same differences as floats that are signed or unsigned bytes. A zero point of 0 is null.
Codes as_bytes(const Codes& codes, bool is_signed) {
  const int shift = (is_signed ? 0 : 128) - (codes.values->dtype == DType::i8 ? 0 : 128);
  const auto shifted = [&](Value x) {
    return shift == 0 ? cast(x, DType::f32) : add(cast(x, DType::f32), shift);
  };
  const Value zero_point = shifted(
      codes.zero_point != nullptr ? codes.zero_point
                                  : scalar(*codes.values->graph, codes.values->dtype, int64_t{0}));
  const std::optional<Scalar> known = known_uniform(zero_point);
  return {shifted(codes.values), known && to_double(*known) == 0 ? nullptr : zero_point};
}

/// How far the weights' zero points may lie from the middle of their type.
int64_t largest_offset(const Codes& weights) {
  if (are_symmetric(weights)) return 0;
  const auto known =
      weights.zero_point != nullptr ? known_tensor(weights.zero_point) : std::nullopt;
  if (!known) return 128;
  const int middle = known->dtype == DType::u8 ? 128 : 0;
  int64_t largest = 0;
  for (int64_t i = 0; i < known->size(); ++i) {
    largest = std::max(largest, std::abs(to_integer(known->get(i)) - middle));
  }
  return largest;
}

/// The largest sum of a filter's positive weights, or of its negative ones, within any part of
/// `step` terms. `filters` is [n, k], and its bytes count from the middle of their type.
int64_t heaviest_part(Value filters, int64_t step) {
  const auto* stored = source_of(filters)->as<op::Constant>();
  const Expr address = address_of(filters);
  const std::optional<Expr> pitch = stride_of(address, 0);
  const std::optional<Expr> stride = stride_of(address, 1);
  if (stored == nullptr || is_guarded(filters) || !pitch || !pitch->is_constant() || !stride ||
      !stride->is_constant()) {
    return step * 128;
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(stored->tensor().bytes.data()) +
                      substitute(address, Index{0, 0}).constant();
  const int flip = filters->dtype == DType::i8 ? 128 : 0;
  const int64_t count = filters->shape[0].constant();
  const int64_t depth = filters->shape[1].constant();
  const int64_t across = pitch->constant();
  const int64_t along = stride->constant();
  // A few filters at a time are read in whole cache lines, whichever way they lie.
  constexpr int64_t together = 64;
  int64_t heaviest = 0;
  for (int64_t first = 0; first < count; first += together) {
    const int64_t width = std::min(together, count - first);
    for (int64_t start = 0; start < depth; start += step) {
      std::array<int64_t, together> positive = {};
      std::array<int64_t, together> total = {};
      for (int64_t k = start; k < std::min(start + step, depth); ++k) {
        for (int64_t i = 0; i < width; ++i) {
          const int weight = (bytes[(first + i) * across + k * along] ^ flip) - 128;
          positive[i] += std::max(weight, 0);
          total[i] += weight;
        }
      }
      for (int64_t i = 0; i < width; ++i) {
        heaviest = std::max({heaviest, positive[i], positive[i] - total[i]});
      }
    }
  }
  return heaviest;
}

/// How many channels of `taps` terms each a part may have, given these very weights. Trained ones
/// seldom need a second part. Gives 0 if there would be too many.
int64_t exact_channels(const Codes& weights, Value filters, int64_t taps) {
  constexpr int64_t most_weight = (int64_t{1} << 24) / 256;
  const int64_t channels = filters->shape[1].constant() / taps;
  const int64_t offset = largest_offset(weights);
  for (int64_t parts = 1; parts <= most_parts; parts *= 2) {
    const int64_t step = part_length(channels, (channels + parts - 1) / parts);
    const int64_t terms = step * taps;
    if (terms * (128 + offset) <= most_weight ||
        heaviest_part(filters, terms) + terms * offset <= most_weight) {
      return step;
    }
  }
  return 0;
}

/// Both functions take the first operand, and reduce it against each filter or against ones.
struct Contraction {
  std::function<Value(Value x, Value w)> multiply;
  std::function<Value(Value x)> add_up;
};

/// The sums of (x - x0) (w - w0) are those of x w, less x0 times w's, less w0 times (x - x0)'s.
/// Channels come last and filters first. The zero points can be broadcast to the result.
Value product_of_bytes(const Codes& x, const Codes& w, int64_t step,
                       const Contraction& contraction) {
  return sum_in_steps(w.values->shape.back().constant(), step, [&](int64_t start, int64_t count) {
    const Value terms = slice(x.values, x.values->rank() - 1, start, count);
    const Value filters = slice(w.values, w.values->rank() - 1, start, count);
    // These come before the product, so that its epilogue can read them.
    const Value totals = w.zero_point == nullptr
                             ? nullptr
                             : contraction.add_up(centred({terms, x.zero_point}, DType::f32));
    Value sums = contraction.multiply(terms, filters);
    if (x.zero_point != nullptr) {
      sums =
          add(sums, mul(neg(x.zero_point), sum(filters, axes_between(1, filters->rank()), false)));
    }
    return totals == nullptr ? sums : sub(sums, mul(totals, w.zero_point));
  });
}

bool has_fixed_bytes(const Codes& x, const Codes& weights) {
  return are_bytes(x) && are_bytes(weights) && weights.values->is_fixed() &&
         weights.values->size() != 0;
}

/// Null if the integer kernels cannot serve.
Value matmul_of_bytes(const Codes& a, const Codes& b) {
  if (!has_fixed_bytes(a, b) || a.values->rank() < 2 || b.values->rank() != 2) return nullptr;
  const bool is_by_row =
      a.zero_point == nullptr || a.zero_point->rank() == 0 || a.zero_point->shape.back() == 1;
  const bool is_by_column = b.zero_point == nullptr || b.zero_point->rank() == 0 ||
                            (b.zero_point->rank() == 2 && b.zero_point->shape[0] == 1);
  const Value filters = move_axis(b.values, 1, 0);
  const int64_t step = is_by_row && is_by_column ? exact_channels(b, filters, 1) : 0;
  if (step == 0) return nullptr;
  Graph& graph = *filters->graph;
  graph.require_equal(a.values->shape.back(), filters->shape[1],
                      "the inner sizes of a product must agree");
  const Codes x = as_bytes(a, are_symmetric(a));
  keep_float32(graph);
  return product_of_bytes(
      x, as_bytes({filters, b.zero_point}, true), step,
      {matmul_transposed, [](Value terms) { return sum(terms, {terms->rank() - 1}, true); }});
}

/// Pads the spatial axes with the zero point, and takes those pads out of the window.
Value pad_with_zero_point(const Codes& x, Window& window) {
  const Shape before = joined({{0}, window.pads_before, {0}});
  const Shape after = joined({{0}, window.pads_after, {0}});
  window.pads_before = window.pads_after = Shape(window.strides.size());
  if (const auto known = known_uniform(x.zero_point)) return pad(x.values, before, after, *known);
  const Value padded = pad(x.values, before, after);
  if (!is_guarded(padded)) return padded;
  const Value inside = full(*padded->graph, DType::boolean, x.values->shape, int64_t{1});
  return select(pad(inside, before, after, int64_t{0}), padded, x.zero_point);
}

/// Of a well-formed convolution without groups. Null if the integer kernels cannot serve.
Value conv_of_bytes(const OnnxNode& node, const Codes& input, const Codes& weights) {
  if (!has_fixed_bytes(input, weights)) return nullptr;
  const Shape& shape = weights.values->shape;
  const Value offsets = weights.zero_point;
  if ((input.zero_point != nullptr && input.zero_point->rank() != 0) ||
      (offsets != nullptr && offsets->rank() != 0 &&
       (offsets->rank() != std::ssize(shape) || offsets->size() != offsets->shape[0]))) {
    return nullptr;
  }
  const int last = weights.values->rank() - 1;
  const Shape kernel = kernel_of(weights.values);
  const int64_t step =
      exact_channels(weights, merge_axes(weights.values, 1, last + 1), product(kernel).constant());
  if (step == 0) return nullptr;
  Graph& graph = *input.values->graph;
  graph.require_equal(input.values->shape[1], shape[1],
                      "the input must have the weight's channels");

  Window window = sliding_over(node, kernel, part_of(input.values->shape, 2));
  Codes x = as_bytes({move_axis(input.values, 1, last), input.zero_point}, are_symmetric(input));
  if (x.zero_point != nullptr) x.values = pad_with_zero_point(x, window);
  keep_float32(graph);
  const Codes w = as_bytes({move_axis(weights.values, 1, last),
                            offsets == nullptr ? nullptr : reshape(offsets, {offsets->size()})},
                           true);
  const auto multiply = [&](Value terms, Value filters) { return conv(terms, filters, window, 1); };
  const auto add_up = [&](Value terms) {
    return multiply(sum(terms, {last}, true),
                    full(graph, DType::f32, joined({{1}, kernel, {1}}), 1.0));
  };
  return move_axis(product_of_bytes(x, w, step, {multiply, add_up}), last, 1);
}

}  // namespace

Value matmul_of_codes(const Codes& a, const Codes& b) {
  if (const Value sums = matmul_of_bytes(a, b)) return sums;
  const int64_t longest = exact_terms(a, b);
  const int least_rank = std::min(a.values->rank(), b.values->rank());
  if (longest == 0 || least_rank == 0) return matmul(centred(a), centred(b));
  keep_weights_whole(a, b);
  const Value x = centred(a, DType::f32);
  const Value w = centred(b, DType::f32);
  const int inner = std::max(w->rank() - 2, 0);
  x->graph->require_equal(x->shape.back(), w->shape[inner],
                          "the inner sizes of a product must agree");
  const Value sums = sum_of_parts(w->shape[inner], longest, [&](int64_t start, int64_t count) {
    return matmul(slice(x, x->rank() - 1, start, count), slice(w, inner, start, count));
  });
  if (sums != nullptr) return sums;
  if (least_rank == 1) return matmul(centred(a), centred(b));
  return sum_of_batched_parts(x, move_axis(w, inner + 1, inner), longest);
}

Value conv_of_codes(const OnnxNode& node, const Codes& x, const Codes& weights) {
  const Expr taps = product(kernel_of(weights.values));
  const Expr channels = weights.values->shape[1];
  const int64_t groups = node.integer("group", 1);
  // Whatever is ill-formed is left for convolve() to refuse.
  const bool is_regular = taps.is_constant() && taps != 0 && groups >= 1 &&
                          x.values->rank() == weights.values->rank() &&
                          !provably_differ(x.values->shape[1], channels * groups);
  if (const Value sums = is_regular && groups == 1 ? conv_of_bytes(node, x, weights) : nullptr) {
    return sums;
  }
  const int64_t longest = is_regular ? exact_terms(x, weights) / taps.constant() : 0;
  const Value sums = sum_of_parts(channels, longest, [&](int64_t start, int64_t count) {
    keep_weights_whole(x, weights);
    const Value grouped = split_axis(centred(x, DType::f32), 1, {groups, channels});
    return convolve(node, merge_axes(slice(grouped, 2, start, count), 1, 3),
                    slice(centred(weights, DType::f32), 1, start, count));
  });
  return sums != nullptr ? sums : convolve(node, centred(x), centred(weights));
}

}  // namespace quench::importer
