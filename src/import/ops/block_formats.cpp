// DequantizePacked: the block formats of GGUF files, decoded where they are used.

#include <array>
#include <cmath>
#include <map>

#include "base/error.h"
#include "import/formulas.h"
#include "import/narrow_types.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

// Every value here is a matrix with a row for each block. Bytes and codes are i32.

Value shifted_up(Value x, Operand bits) { return apply(ScalarOp::shift_left, {x, bits}); }
Value shifted_down(Value x, Operand bits) { return apply(ScalarOp::shift_right, {x, bits}); }
Value real(Value x) { return cast(x, DType::f32); }
Value bytes_at(Value blocks, int64_t first, int64_t count) {
  return slice(blocks, 1, first, count);
}

Value signed_at(Value blocks, int64_t first, int64_t count) {
  return cast(bytes_at(blocks, first, count), DType::i8);
}

/// Each run of `run` bytes gives the lowest `bits` bits of them all, then the next, and so on.
Value fields(Value bytes, int bits, int64_t run) {
  const Value runs = split_axis(bytes, 1, {floor_div(bytes->shape[1], run), 1, run});
  const Value shifts = along(mul(count_up(*bytes->graph, 8 / bits, DType::i32), bits), 2, 4);
  return merge_axes(both(shifted_down(runs, shifts), (1 << bits) - 1), 1, 4);
}

/// An IEEE float, least significant byte first.
Value float_at(Value blocks, int64_t first, int exponent_bits, int mantissa_bits) {
  const int width = 1 + exponent_bits + mantissa_bits;
  Value word = scalar(*blocks->graph, DType::i64, int64_t{0});
  for (int bit = 0; bit < width; bit += 8) {
    word = either(word, shifted_up(cast(bytes_at(blocks, first + bit / 8, 1), DType::i64), bit));
  }
  const int last = (1 << exponent_bits) - 1;
  std::vector<float> units;
  for (int code = 0; code <= last; ++code) {
    units.push_back(std::ldexp(1.0F, std::max(code, 1) - last / 2 - mantissa_bits));
  }
  const Value exponent = both(shifted_down(word, mantissa_bits), last);
  const Value mantissa = both(word, (1 << mantissa_bits) - 1);
  const Value digits = real(either(mantissa, shifted_up(minimum(exponent, 1), mantissa_bits)));
  const Value special = select(equal(mantissa, 0), infinity, std::nan(""));
  const Value size = select(equal(exponent, last), special, mul(digits, look_up(units, exponent)));
  return select(equal(shifted_down(word, width - 1), 0), size, neg(size));
}

Value half_at(Value blocks, int64_t first) { return float_at(blocks, first, 5, 10); }

/// Each column of `factors` serves as many consecutive columns of `like`.
Value spread(Value factors, Value like) {
  const Index at = variables_over(like->shape);
  const Expr share = floor_div(like->shape[1], factors->shape[1]);
  return reindex(factors, like->shape, {at[0], floor_div(at[1], share)});
}

Value scaled(Value factors, Value codes) { return mul(spread(factors, codes), real(codes)); }

/// Of Q4_K and Q5_K: eight scales and eight offsets of six bits each.
Value with_six_bit_scales(Value b, Value codes) {
  const auto factors = [&](int64_t half, int64_t first, Value low_bits) {
    const Value early = bytes_at(b, first, 4);
    const Value late = either(low_bits, shifted_up(shifted_down(early, 6), 4));
    return mul(half_at(b, half), real(concat({both(early, 63), late}, 1)));
  };
  const Value rest = bytes_at(b, 12, 4);
  return sub(scaled(factors(0, 4, both(rest, 15)), codes),
             spread(factors(2, 8, shifted_down(rest, 4)), codes));
}

Value nibbles(Value b, int64_t first, int64_t count, int64_t run = 16) {
  return fields(bytes_at(b, first, count), 4, run);
}

Value five_bits(Value b, int64_t first) {
  return either(nibbles(b, first + 4, 16), shifted_up(fields(bytes_at(b, first, 4), 1, 1), 4));
}

Value nonlinear(Value codes) {
  return look_up({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, codes);
}

/// Twice the 4-bit floats, whose scales are halved to match. Neither zero has a sign.
Value doubled_floats(Value codes) {
  return look_up({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, codes);
}

Value q4_0(Value b) { return scaled(half_at(b, 0), sub(nibbles(b, 2, 16), 8)); }
Value q4_1(Value b) { return add(scaled(half_at(b, 0), nibbles(b, 4, 16)), half_at(b, 2)); }
Value q5_0(Value b) { return scaled(half_at(b, 0), sub(five_bits(b, 2), 16)); }
Value q5_1(Value b) { return add(scaled(half_at(b, 0), five_bits(b, 4)), half_at(b, 2)); }
Value q8_0(Value b) { return scaled(half_at(b, 0), signed_at(b, 2, 32)); }
Value q8_1(Value b) { return scaled(half_at(b, 0), signed_at(b, 4, 32)); }
Value q8_k(Value b) { return scaled(float_at(b, 0, 8, 23), signed_at(b, 4, 256)); }
Value q4_k(Value b) { return with_six_bit_scales(b, nibbles(b, 16, 128, 32)); }
Value iq4_nl(Value b) { return scaled(half_at(b, 0), nonlinear(nibbles(b, 2, 16))); }
Value q2_0(Value b) { return scaled(half_at(b, 0), sub(fields(bytes_at(b, 2, 16), 2, 1), 1)); }
Value tq2_0(Value b) { return scaled(half_at(b, 64), sub(fields(bytes_at(b, 0, 64), 2, 32), 1)); }

Value q1_0(Value b) {
  return scaled(half_at(b, 0), sub(mul(fields(bytes_at(b, 2, 16), 1, 1), 2), 1));
}

Value q2_k(Value b) {
  const Value codes = fields(bytes_at(b, 16, 64), 2, 32);
  const Value factors = bytes_at(b, 0, 16);
  return sub(scaled(mul(half_at(b, 80), real(both(factors, 15))), codes),
             spread(mul(half_at(b, 82), real(shifted_down(factors, 4))), codes));
}

/// Numbers of six bits, less 32.
Value six_bits(Value low, Value high) { return sub(either(low, shifted_up(high, 4)), 32); }

Value q3_k(Value b) {
  const Value high = fields(bytes_at(b, 0, 32), 1, 32);
  const Value codes = sub(either(fields(bytes_at(b, 32, 64), 2, 32), shifted_up(high, 2)), 4);
  const Value factors = six_bits(nibbles(b, 96, 8, 8), fields(bytes_at(b, 104, 4), 2, 4));
  return scaled(mul(half_at(b, 108), real(factors)), codes);
}

Value q5_k(Value b) {
  const Value high = fields(bytes_at(b, 16, 32), 1, 32);
  return with_six_bit_scales(b, either(nibbles(b, 48, 128, 32), shifted_up(high, 4)));
}

Value q6_k(Value b) {
  const Value codes = six_bits(nibbles(b, 0, 128, 64), fields(bytes_at(b, 128, 64), 2, 32));
  return scaled(mul(half_at(b, 208), real(signed_at(b, 192, 16))), codes);
}

Value iq4_xs(Value b) {
  const Value factors = six_bits(nibbles(b, 4, 4, 1), fields(bytes_at(b, 2, 2), 2, 1));
  return scaled(mul(half_at(b, 0), real(factors)), nonlinear(nibbles(b, 8, 128)));
}

/// A byte is a fraction of 256, whose first digits in base 3 are the codes.
Value tq1_0(Value b) {
  std::vector<Value> digits;
  for (const auto& [first, count, places] : {std::array{0, 32, 5}, {32, 16, 5}, {48, 4, 4}}) {
    for (int place = 0, power = 1; place < places; ++place, power *= 3) {
      digits.push_back(shifted_down(mul(both(mul(bytes_at(b, first, count), power), 255), 3), 8));
    }
  }
  return scaled(half_at(b, 52), sub(concat(digits, 1), 1));
}

Value mxfp4(Value b) {
  std::vector<float> factors;
  for (int code = 0; code < 256; ++code) factors.push_back(std::ldexp(1.0F, code - 128));
  return scaled(look_up(factors, bytes_at(b, 0, 1)), doubled_floats(nibbles(b, 1, 16)));
}

Value nvfp4(Value b) {
  std::vector<float> factors;
  for (int code = 0; code < 256; ++code) {
    const int exponent = code / 8 % 16;
    const auto digits = static_cast<float>(code % 8 + (exponent > 0 ? 8 : 0));
    factors.push_back(code == 127 ? 0 : std::ldexp(digits, std::max(exponent, 1) - 11));
  }
  return scaled(look_up(factors, bytes_at(b, 0, 4)), doubled_floats(nibbles(b, 4, 32, 8)));
}

struct BlockFormat {
  int64_t elements;
  int64_t bytes;
  Value (*decode)(Value blocks);
};

const BlockFormat& format_named(const std::string& name) {
  static const std::map<std::string, BlockFormat> formats = {
      {"gguf:q1_0", {128, 18, q1_0}},    {"gguf:q2_0", {64, 18, q2_0}},
      {"gguf:q4_0", {32, 18, q4_0}},     {"gguf:q4_1", {32, 20, q4_1}},
      {"gguf:q5_0", {32, 22, q5_0}},     {"gguf:q5_1", {32, 24, q5_1}},
      {"gguf:q8_0", {32, 34, q8_0}},     {"gguf:q8_1", {32, 36, q8_1}},
      {"gguf:q2_k", {256, 84, q2_k}},    {"gguf:q3_k", {256, 110, q3_k}},
      {"gguf:q4_k", {256, 144, q4_k}},   {"gguf:q5_k", {256, 176, q5_k}},
      {"gguf:q6_k", {256, 210, q6_k}},   {"gguf:q8_k", {256, 292, q8_k}},
      {"gguf:iq4_nl", {32, 18, iq4_nl}}, {"gguf:iq4_xs", {256, 136, iq4_xs}},
      {"gguf:tq1_0", {256, 54, tq1_0}},  {"gguf:tq2_0", {256, 66, tq2_0}},
      {"gguf:mxfp4", {32, 17, mxfp4}},   {"gguf:nvfp4", {64, 36, nvfp4}}};
  const auto found = formats.find(name);
  if (found == formats.end()) {
    fail(
        "the format \"{}\" is not supported. Quantize to one without a codebook, such as gguf:q4_k",
        name);
  }
  return found->second;
}

Value dequantize_packed(const OnnxNode& node) {
  const BlockFormat& format = format_named(node.text("format"));
  const Dims dims = node.integers("shape");
  if (dims.empty() || dims.back() % format.elements != 0) {
    fail("the shape's last size must be a multiple of the {} elements of a block", format.elements);
  }
  const int64_t count = element_count(dims) / format.elements;
  const Value bytes = with_shape(node.input(0), {Expr(count) * format.bytes}, "the bytes");
  const Value blocks = cast(reshape(bytes, {count, format.bytes}), DType::i32);
  return encode(reshape(format.decode(blocks), to_shape(dims)),
                node.dtype("output_dtype", DType::f32));
}

}  // namespace

Operators block_format_operators() { return {{"DequantizePacked", dequantize_packed}}; }

}  // namespace quench::importer
