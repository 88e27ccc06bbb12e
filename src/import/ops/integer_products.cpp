#include "import/ops/integer_products.h"

#include <algorithm>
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

/// The sum of part(start, count) over an axis, in parts of at most `longest`. Null if the axis is
/// dynamic, or takes too many.
Value sum_of_parts(const Expr& size, int64_t longest,
                   const std::function<Value(int64_t, int64_t)>& part) {
  constexpr int64_t alignment = 16;  // Tensor cores need no padding then.
  if (!size.is_constant() || size == 0 || longest == 0) return nullptr;
  const int64_t length = size.constant();
  const int64_t unit = length > longest && longest >= alignment ? alignment : 1;
  const Expr count = ceil_div(size, longest / unit * unit);
  if (count.constant() > most_parts) return nullptr;
  const int64_t step = ceil_div(size, count * unit).constant() * unit;
  Value total = nullptr;
  for (int64_t start = 0; start < length; start += step) {
    const Value sums = cast(part(start, std::min(step, length - start)), DType::i32);
    total = total == nullptr ? sums : add(total, sums);
  }
  return total;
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

}  // namespace

Value matmul_of_codes(const Codes& a, const Codes& b) {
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
