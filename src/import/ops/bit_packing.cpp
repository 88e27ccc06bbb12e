#include <bit>

#include "base/error.h"
#include "import/formulas.h"
#include "import/narrow_types.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

/// Groups of codes are the digits of numbers, least significant first, that are `bits` wide.
struct Packing {
  int64_t radix;
  Dims place_values;
  int bits;
};

Dims powers(int64_t base, int64_t count) {
  if (count < 1) fail("the group size must be positive, but it is {}", count);
  Dims values = {1};
  while (std::ssize(values) < count) {
    if (values.back() > std::numeric_limits<int64_t>::max() / base)
      fail("a group does not fit in 63 bits");
    values.push_back(values.back() * base);
  }
  return values;
}

Packing packing_of(const OnnxNode& node) {
  const int64_t bits = node.integer("bits", 0);
  const int64_t radix = bits >= 1 && bits <= 8 ? int64_t{1} << bits : node.integer("radix", 0);
  if (radix < 2 || radix > 256) fail("it needs 1 to 8 bits, or a radix from 2 to 256");
  const Dims place_values = powers(radix, node.integer("group_size", 1));
  const int64_t greatest = (Expr(place_values.back()) * radix - 1).constant();
  return {radix, place_values, static_cast<int>(std::bit_width(static_cast<uint64_t>(greatest)))};
}

Value table(Graph& graph, const Dims& values) {
  return constant(graph, Tensor::of_integers({std::ssize(values)}, values));
}

/// Each number of the last axis becomes its digits.
Value to_digits(Value x, int64_t radix, const Dims& place_values) {
  const Value shifted =
      div(unsqueeze(cast(x, DType::i64), x->rank()), table(*x->graph, place_values));
  return merge_axes(apply(ScalarOp::rem, {shifted, radix}), x->rank() - 1, x->rank() + 1);
}

/// The digits along the last axis, followed by zeros, become numbers.
Value from_digits(Value x, const Dims& place_values) {
  const int last = x->rank() - 1;
  const Expr width = std::ssize(place_values);
  const Expr count = ceil_div(x->shape[last], width);
  Shape after(x->rank());
  after[last] = count * width - x->shape[last];
  const Value digits =
      split_axis(pad(cast(x, DType::i64), Shape(x->rank()), after), last, {count, width});
  return sum(mul(digits, table(*x->graph, place_values)), {last + 1}, false);
}

Dims bit_values(DType word) {
  if (word != DType::u8 && word != DType::u32)
    fail("the words must be u8 or u32, not {}", dtype_name(word));
  return powers(2, bit_width(word));
}

Value pack(const OnnxNode& node) {
  const int rank = node.input(0)->rank();
  const int axis = node.axis(rank, -1);
  const Packing packing = packing_of(node);
  const DType word = node.dtype("output_type", DType::u8);
  const Value groups = from_digits(move_axis(node.input(0), axis, rank - 1), packing.place_values);
  const Value words = from_digits(to_digits(groups, 2, powers(2, packing.bits)), bit_values(word));
  return move_axis(cast(words, word), rank - 1, axis);
}

Value unpack(const OnnxNode& node) {
  const Value x = node.input(0);
  const int last = x->rank() - 1;
  const int axis = node.axis(x->rank(), -1);
  const Packing packing = packing_of(node);
  const Value bits = to_digits(move_axis(x, axis, last), 2, bit_values(x->dtype));
  const Value codes =
      to_digits(from_digits(bits, powers(2, packing.bits)), packing.radix, packing.place_values);
  const Expr count = node.size(1);
  node.graph().require_at_least(min(count, codes->shape[last] - count), 0,
                                "the words must hold as many codes as the count says");
  return move_axis(cast(slice(codes, last, 0, count), DType::u8), last, axis);
}

Item bit_cast(const OnnxNode& node) {
  const DType from = node.item(0).dtype;
  const DType to = node.dtype("to");
  if (from == to) return node.item(0);
  if (bit_width(from) != bit_width(to))
    fail("{} and {} differ in width", dtype_name(from), dtype_name(to));
  const Value stored = encode(node.input(0), from, {.saturate = false});
  if (!is_float(stored->dtype) && !is_float(stored_type(to)))
    return decode(cast(stored, stored_type(to)), to);
  // No scalar operation sees the bits of a float.
  const auto relabel = [to](std::vector<Tensor> tensors) {
    tensors[0].dtype = to;
    return tensors;
  };
  return node.flow().call(relabel, {stored},
                          {{to, {stored->shape.begin(), stored->shape.end()}}})[0];
}

}  // namespace

Operators bit_packing_operators() {
  return {{"BitCast", bit_cast}, {"Pack", pack}, {"Unpack", unpack}};
}

}  // namespace quench::importer
