// x ((codes - zeros) * scales)  ->  PackedMatMul, whose kernels expand the weights as they go.
//
// Until this pass such weights are an ordinary formula, so that the passes before it can merge
// products and defer norms without knowing of them.

#include "passes/packed_weights.h"

#include <algorithm>
#include <cmath>

#include "ir/folding.h"
#include "ir/recipes.h"
#include "passes/codes.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench {
namespace {

/// Bounds the search in a formula of weights.
constexpr int most_weight_steps = 14;
/// The block of a parameter that is the same all along k.
constexpr int64_t whole_row = int64_t{1} << 31;

/// As whole_range(), but it follows the unpacking of bytes, and reads no tensor of them.
std::optional<WholeRange> unpacked_range(Value value, int depth = most_weight_steps) {
  using enum ScalarOp;
  if (const auto uniform = ir::known_uniform(value); uniform && is_integer(value->dtype)) {
    return WholeRange{to_double(*uniform), to_double(*uniform)};
  }
  if (depth == 0 || ir::is_guarded(value)) return std::nullopt;
  value = ir::source_of(value);
  const auto operand = [&] { return unpacked_range(value->operands[0], depth - 1); };
  if (is_float(value->dtype)) return ir::is_op(value, cast) ? operand() : whole_range(value);
  if (value->dtype != DType::u8 && value->dtype != DType::i8) return std::nullopt;

  std::optional<WholeRange> range;
  if (ir::is_op(value, cast)) {
    range = operand();
  } else if (ir::is_any_op(value, {bit_and, bit_xor, sub}) &&
             ir::known_uniform(value->operands[1])) {
    const double number = to_double(ir::known_uniform(value->operands[1]).value());
    const auto is_nibble = [](WholeRange x) { return x.low >= 0 && x.high <= 15; };
    if (ir::is_op(value, bit_and)) {
      if (number >= 0) range = {0, number};
    } else if (const auto x = operand(); x && ir::is_op(value, sub)) {
      range = {x->low - number, x->high - number};
    } else if (x && is_nibble(*x) && is_nibble({number, number})) {
      range = {0, 15};
    }
  }
  const double least = value->dtype == DType::i8 ? -128 : 0;
  const bool wraps = !range || range->low < least || range->high > least + 255;
  return wraps ? WholeRange{least, least + 255} : range;
}

/// The longest block in which a parameter of the weights' shape does not change.
int64_t block_of(Value parameter) {
  const Expr address = ir::address_of(parameter);
  if (ir::is_guarded(parameter)) return 1;
  if (!address.uses(1)) return whole_row;
  for (int64_t block = PackedFormat::most_block; block >= PackedFormat::least_block; block /= 2) {
    const Expr first = Expr::variable(1, ceil_div(parameter->shape[1], block)) * block;
    if (!substitute(address, 1, first + Expr::variable(2, block)).uses(2)) return block;
  }
  return 1;
}

/// (codes - zeros) * scales * gains.
struct BlockedWeights {
  Value codes = nullptr;  ///< u8[n, k].
  int bits = 0;
  int64_t block = whole_row;
  Value zeros = nullptr;   ///< f32[n, blocks].
  Value scales = nullptr;  ///< The same, or null.
  Value gains = nullptr;   ///< f32[k], or null.
  bool zeros_are_codes = true;

  /// A parameter that has one element for each `from` of k, with one for each block.
  Value for_blocks(Value parameter, int64_t from = 1) const {
    const Shape shape = {codes->shape[0], ceil_div(codes->shape[1], block)};
    const Index at = variables_over(shape);
    return ir::cast(ir::reindex(parameter, shape, {at[0], floor_div(at[1] * block, from)}),
                    DType::f32);
  }

  void shorten_blocks(int64_t most) {
    const int64_t from = std::exchange(block, std::min(block, most));
    if (from == block) return;
    zeros = for_blocks(zeros, from);
    if (scales != nullptr) scales = for_blocks(scales, from);
  }
};

using MaybeBlocked = std::optional<BlockedWeights>;
MaybeBlocked as_blocked(Value weights, int depth = most_weight_steps);

MaybeBlocked bare_codes(Value bytes) {
  const auto range = unpacked_range(bytes);
  if (!range || ir::repeats(bytes)) return std::nullopt;
  const auto shift = static_cast<int64_t>(-std::min(range->low, 0.0));
  return BlockedWeights{.codes = ir::add(ir::cast(bytes, DType::u8), shift),
                        .bits = range->high + static_cast<double>(shift) < 16 ? 4 : 8,
                        .zeros = ir::full(*bytes->graph, DType::f32, {bytes->shape[0], 1}, shift)};
}

MaybeBlocked less_zeros(MaybeBlocked weights, Value zeros) {
  const auto shift = weights ? ir::known_uniform(weights->zeros) : std::nullopt;
  if (!weights || !shift || weights->scales != nullptr || weights->gains != nullptr) {
    return std::nullopt;
  }
  const auto range = unpacked_range(zeros);
  weights->zeros_are_codes &= range && range->low + to_double(*shift) >= 0 &&
                              range->high + to_double(*shift) < 1 << weights->bits;
  weights->shorten_blocks(block_of(zeros));
  weights->zeros = ir::add(weights->zeros, weights->for_blocks(zeros));
  return weights;
}

BlockedWeights times_factor(BlockedWeights weights, Value factor) {
  const auto join = [](Value& known, Value more) {
    known = known != nullptr ? ir::mul(known, more) : more;
  };
  const int64_t block = block_of(factor);
  if (block == 1 && !ir::varying_axes(factor)[0]) {
    const Value row = ir::reshape(ir::narrow(factor, {false, true}), {factor->shape[1]});
    join(weights.gains, ir::cast(row, DType::f32));
  } else {
    weights.shorten_blocks(block);
    join(weights.scales, weights.for_blocks(factor));
  }
  return weights;
}

/// A view that picks whole rows from a concat of weights, as merged products have.
MaybeBlocked joined_rows(Value weights, int depth) {
  const Value whole = ir::source_of(weights);
  const Index index = ir::view_of(weights).index;
  if (whole->rank() != 2 || whole->as<op::Concat>()->axis != 0 || index[0].uses(1) ||
      whole->shape[1] != weights->shape[1] || index[1] != Expr::variable(1, whole->shape[1])) {
    return std::nullopt;
  }
  std::vector<BlockedWeights> parts;
  BlockedWeights joined;
  for (const Value operand : whole->operands) {
    const MaybeBlocked part = as_blocked(operand, depth);
    if (!part || part->scales == nullptr || (!parts.empty() && part->gains != joined.gains)) {
      return std::nullopt;
    }
    joined.bits = std::max(joined.bits, part->bits);
    joined.block = std::min(joined.block, part->block);
    joined.gains = part->gains;
    joined.zeros_are_codes &= part->zeros_are_codes;
    parts.push_back(*part);
  }
  for (BlockedWeights& part : parts) part.shorten_blocks(joined.block);
  for (const auto member :
       {&BlockedWeights::codes, &BlockedWeights::zeros, &BlockedWeights::scales}) {
    std::vector<Value> values;
    for (const BlockedWeights& part : parts) values.push_back(part.*member);
    const Shape shape = {weights->shape[0], values[0]->shape[1]};
    const auto uniform = ir::known_uniform(values[0]);
    const auto is_alike = [&](Value x) { return ir::known_uniform(x) == uniform; };
    joined.*member =
        uniform && std::ranges::all_of(values, is_alike)
            ? ir::full(*weights->graph, values[0]->dtype, shape, *uniform)
            : ir::reindex(ir::concat(values, 0), shape, {index[0], Expr::variable(1, shape[1])});
  }
  return joined;
}

MaybeBlocked as_blocked(Value weights, int depth) {
  const Value source = ir::source_of(weights);
  if (depth-- == 0 || ir::is_guarded(weights)) return std::nullopt;
  if (!is_float(source->dtype)) return bare_codes(weights);
  if (source->is<op::Concat>()) return joined_rows(weights, depth);
  const auto operand = [&](size_t i) {
    return ir::reindex(source->operands[i], weights->shape, ir::view_of(weights).index);
  };
  if (ir::is_op(source, ScalarOp::cast)) return as_blocked(operand(0), depth);
  if (ir::is_op(source, ScalarOp::sub)) {
    return less_zeros(as_blocked(operand(0), depth), operand(1));
  }
  for (size_t side = 0; ir::is_op(source, ScalarOp::mul) && side < 2; ++side) {
    if (const MaybeBlocked found = as_blocked(operand(side), depth)) {
      return times_factor(*found, operand(1 - side));
    }
  }
  return std::nullopt;
}

/// Bytes with one scale for each filter are left to the kernels for integers or floats.
MaybeBlocked quantized_by_blocks(Value weights) {
  if (weights->rank() != 2 || !weights->is_fixed() || weights->size() == 0) return std::nullopt;
  const MaybeBlocked found = as_blocked(weights);
  const bool qualifies =
      found && found->scales != nullptr && (found->bits == 4 || found->block != whole_row);
  return qualifies ? found : std::nullopt;
}

/// For each row, a power of two that is just above its magnitudes.
Value row_units(Value x) {
  const Value largest =
      ir::reduce(ReduceOp::max, ir::apply(ScalarOp::abs, x), {x->rank() - 1}, true);
  const Value exponent =
      ir::apply(ScalarOp::ceil, ir::div(ir::apply(ScalarOp::log, largest), std::log(2.0)));
  return ir::apply(ScalarOp::pow, {2.0, ir::minimum(ir::maximum(exponent, -100.0), 100.0)});
}

/// x[index], and 0 outside it.
Value padded_view(Value x, const Shape& shape, const Index& index) {
  Guard guard;
  for (int axis = 0; axis < x->rank(); ++axis) add_bounds(guard, index[axis], x->shape[axis]);
  const Value view = ir::reindex(x, shape, index, guard, Tensor::filled(x->dtype, {}, 0.0).get(0));
  // Folding would leave a broadcast as it is, and the kernels need every element.
  return ir::is_broadcast(view) ? ir::folded(view) : view;
}

Value packed_product(Value node, BlockedWeights weights, const Target& target) {
  Value a = node->operands[0];
  if (weights.gains != nullptr && !target.has_tensor_cores) {
    const Value gains = std::exchange(weights.gains, nullptr);
    a = ir::cast(ir::mul(ir::cast(a, DType::f32), gains), a->dtype);
  }
  weights.shorten_blocks(PackedFormat::most_block);
  PackedFormat format = {.layout = target.has_tensor_cores ? PackedFormat::Layout::fragments
                                                           : PackedFormat::Layout::words,
                         .bits = weights.bits,
                         .block = weights.block,
                         .has_gains = weights.gains != nullptr};
  if (const auto zero = ir::known_uniform(weights.zeros); zero && weights.zeros_are_codes) {
    format.common_zero = static_cast<int>(to_double(*zero));
  }
  const int64_t n = weights.codes->shape[0].constant();
  const int64_t k = weights.codes->shape[1].constant();
  const Shape bytes = format.codes_shape(n, k);
  const auto codes = [&](int part) {
    return padded_view(weights.codes, bytes, format.code_at(variables_over(bytes), part));
  };
  const auto in_tiles = [&](Value x, const Shape& shape) {
    const Index at = variables_over(shape);
    return padded_view(x, shape, {at[0] * format.tile_columns() + at[2], at[1]});
  };

  // Scales and gains of about 1 keep their digits in half, and their products stay in its range.
  const Value scale_units = row_units(weights.scales);
  const Value gain_unit = format.has_gains ? row_units(weights.gains) : nullptr;
  const Shape blocks = format.blocks_shape(n, k);
  std::vector<Value> operands = {
      a, format.bits == 8 ? codes(0) : ir::add(codes(0), ir::mul(codes(1), 16)),
      in_tiles(ir::div(weights.scales, scale_units), blocks),
      in_tiles(format.has_gains ? ir::mul(scale_units, gain_unit) : scale_units,
               {blocks[0], 1, blocks[2]})};
  if (!format.common_zero) {
    const DType dtype = weights.zeros_are_codes ? DType::u8 : DType::f32;
    operands.push_back(in_tiles(ir::cast(weights.zeros, dtype), blocks));
  }
  if (format.has_gains) {
    const Shape shape = {format.padded_k(k)};
    operands.push_back(
        padded_view(ir::div(weights.gains, gain_unit), shape, variables_over(shape)));
  }
  return ir::make(op::PackedMatMul{format}, node->dtype, node->shape, std::move(operands));
}

}  // namespace

int packed_bits(Value weights) {
  const MaybeBlocked found = quantized_by_blocks(weights);
  return found && found->block >= PackedFormat::least_block ? found->bits : 0;
}

void passes::pack_weights(Graph& graph, const PassOptions& options) {
  rewrite(graph, [&](const Site& site) -> Value {
    const Value node = site.node;
    const bool is_conv = node->is<op::Conv>();
    if ((!is_conv && !node->is<op::MatMul>()) || !node->reads_inputs) return nullptr;
    const Value w = node->operands[1];
    if (!w->is_fixed() || w->size() == 0) return nullptr;
    const Expr k = is_conv ? floor_div(w->size(), w->shape[0]) : w->shape.back();
    const MaybeBlocked weights = quantized_by_blocks(ir::reshape(w, {floor_div(w->size(), k), k}));
    if (!weights) return nullptr;
    if (w->rank() == 2 && weights->block >= PackedFormat::least_block) {
      return packed_product(node, *weights, options.target);
    }
    if (node->origin && options.stays_in_floats) {
      const std::string_view reason = is_conv ? "it is a convolution"
                                      : w->rank() > 2
                                          ? "they are a batch of matrices"
                                          : "their blocks are not runs of a multiple of 16 inputs";
      options.stays_in_floats(*node->origin,
                              fmt::format("its weights are expanded in memory, since {}", reason));
    }
    return nullptr;
  });
}

}  // namespace quench
