#include <algorithm>
#include <unordered_map>

#include "passes/decisions.h"
#include "passes/packed_weights.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

Value pad_axis(Value x, int axis, const Expr& size) {
  Shape after(x->rank());
  after[axis] = size - x->shape[axis];
  return ir::pad(x, Shape(x->rank()), after, Tensor::filled(x->dtype, {}, 0.0).get(0));
}

Value trim(Value x, const Expr& channels) { return ir::slice(x, x->rank() - 1, 0, channels); }

bool is_modest_growth(const Expr& from, const Expr& to) {
  constexpr double most = 1.15;
  return static_cast<double>(to.hint()) <= most * static_cast<double>(from.hint());
}

/// The tensors that were joined along the channels to make `x`, or `x` alone.
std::vector<Value> channel_parts(Value x) {
  const Value source = ir::source_of(x);
  const auto* concat = source->as<op::Concat>();
  const int last = x->rank() - 1;
  if (concat == nullptr || ir::is_guarded(x) || source->shape[concat->axis] != x->shape.back() ||
      ir::view_of(x).index[concat->axis] != Expr::variable(last, x->shape.back())) {
    return {x};
  }
  std::vector<Value> parts;
  Expr first;
  for (const Value part : source->operands) {
    const Expr& channels = part->shape[concat->axis];
    for (const Value inner : channel_parts(ir::slice(x, last, first, channels))) {
      parts.push_back(inner);
    }
    first = first + channels;
  }
  return parts;
}

/// The channel to put at each place, which is variable 0, so that memory is read forwards.
Expr channel_order(Value x) {
  const Shape channels = {x->shape.back()};
  Index first_pixel(x->rank());
  first_pixel.back() = Expr::variable(0, channels[0]);
  const Traversal order = memory_order(channels, substitute(ir::address_of(x), first_pixel));
  return substitute(order.index, unflatten(first_pixel.back(), order.sizes))[0];
}

Value with_channel_order(Value x, const Expr& order) {
  Index index = variables_over(x->shape);
  index.back() = substitute(order, 0, index.back());
  return ir::reindex(x, x->shape, index);
}

class ChannelPadder {
 public:
  explicit ChannelPadder(int64_t multiple) : multiple_(multiple) {}

  Value operator()(const Site& site) {
    const Value node = site.node;
    if (!node->reads_inputs || node->rank() == 0) return nullptr;
    if (node->is<op::Pointwise>()) return pad_pointwise(node);
    if (const auto* reduce = node->as<op::Reduce>()) return pad_sum(node, *reduce);
    const auto* conv = node->as<op::Conv>();
    if (conv != nullptr && conv->groups > 1) return pad_depthwise(node, *conv);
    const bool is_dense = conv != nullptr || (node->is<op::MatMul>() && node->rank() == 2);
    if (!is_dense || packed_bits(node->operands[1]) != 0) return nullptr;
    return node->operands[1]->is_fixed() ? pad_product(node) : nullptr;
  }

 private:
  /// A padded value, and what its extra channels hold if that is known.
  struct Padded {
    Value value = nullptr;
    std::optional<Scalar> filler;
  };
  struct Record {
    Expr channels;
    std::optional<Scalar> filler;
  };

  /// Rows that fill whole sectors are much faster than those that only just align, and so are
  /// rows that fill whole cache lines, where that is not much more work.
  Expr rounded(const Expr& channels) const {
    const auto round_up = [&](int64_t unit) { return ceil_div(channels, unit) * unit; };
    if (multiple_ == 1 || channels.hint() <= multiple_) return round_up(multiple_);
    const Expr whole_lines = round_up(8 * multiple_);
    return is_modest_growth(channels, whole_lines) ? whole_lines : round_up(2 * multiple_);
  }

  /// An input that is aligned already is not worth a copy.
  Expr input_width(Value x) const {
    const Expr& channels = x->shape.back();
    return untrimmed(x) || mod(channels, multiple_) != 0 ? rounded(channels) : channels;
  }

  Expr part_width(Value x) const {
    const int64_t sector = multiple_ == 1 ? 1 : 2 * multiple_;
    return ceil_div(input_width(x), sector) * sector;
  }

  /// The tensors that were joined along the channels, unless they would be mostly padding.
  std::vector<Value> parts_to_pad(Value x) const {
    const std::vector<Value> parts = channel_parts(x);
    Expr total;
    for (const Value part : parts) total = total + part_width(part);
    const bool roomy = total.is_constant() && is_modest_growth(rounded(x->shape.back()), total);
    return roomy ? parts : std::vector{x};
  }

  /// The padded value that `x` is the true channels of.
  std::optional<Padded> untrimmed(Value x) const {
    const auto record = padded_.find(ir::source_of(x));
    if (record == padded_.end() || record->second.channels != x->shape.back() ||
        ir::is_guarded(x)) {
      return std::nullopt;
    }
    Shape shape = x->shape;
    shape.back() = record->first->shape.back();
    if (product(shape) != record->first->size() ||
        ir::address_of(x) != flatten(variables_over(x->shape), shape)) {
      return std::nullopt;
    }
    return Padded{ir::reshape(record->first, shape), record->second.filler};
  }

  Padded widened(Value x) const {
    if (auto padded = untrimmed(x)) return *padded;
    Shape shape = x->shape;
    shape.back() = rounded(shape.back());
    // Padding the source of a broadcast leaves it a broadcast.
    const std::vector<bool> varies = ir::varying_axes(x);
    const Value core = ir::narrow(x, varies);
    if (!varies.back()) return {ir::broadcast_to(core, shape), ir::known_uniform(x)};
    return {ir::broadcast_to(pad_axis(core, x->rank() - 1, shape.back()), shape),
            Tensor::filled(x->dtype, {}, 0.0).get(0)};
  }

  Value trimmed(Value padded, const Expr& channels, std::optional<Scalar> filler) {
    // An identity may have given back an operand, whose filler is already on record.
    if (padded->shape.back() != channels) padded_.emplace(padded, Record{channels, filler});
    return trim(padded, channels);
  }

  Value pad_pointwise(Value node) {
    const auto is_trimmed = [&](Value x) { return untrimmed(x).has_value(); };
    if (std::ranges::none_of(node->operands, is_trimmed)) return nullptr;
    // With very few channels padding multiplies the work, which is harmless only in an epilogue.
    const auto is_statistic = [](Value x) { return x->reads_inputs && ir::is_broadcast(x); };
    const bool wasteful = node->shape.back().hint() * 2 <= multiple_;
    if (wasteful && std::ranges::any_of(node->operands, is_statistic)) return nullptr;
    std::vector<Value> operands;
    std::vector<Scalar> fillers;
    for (const Value operand : node->operands) {
      const Padded padded = widened(operand);
      operands.push_back(padded.value);
      if (padded.filler) fillers.push_back(*padded.filler);
    }
    std::optional<Scalar> filler;
    // A NaN among a product's inputs reaches its extra channels too. A mask may clear it from the
    // true channels alone.
    const bool masks = ir::is_op(node, ScalarOp::select) && !is_continuous_select(node);
    if (fillers.size() == operands.size() && !masks) {
      filler = apply_scalar(node->as<op::Pointwise>()->scalar, operands.back()->dtype, node->dtype,
                            fillers);
    }
    return trimmed(ir::rebuild(node, operands), node->shape.back(), filler);
  }

  /// A norm's sums over the channels run over zeros too. They then have the same loop as the padded
  /// work around them, and share its kernel.
  Value pad_sum(Value node, const op::Reduce& reduce) const {
    const Value terms = node->operands[0];
    const auto padded = untrimmed(terms);
    if (!padded || reduce.combine != ReduceOp::sum || reduce.axes != 1) return nullptr;
    const Expr& width = padded->value->shape.back();
    if (!is_modest_growth(terms->shape.back(), width)) return nullptr;
    return ir::rebuild(node, {pad_axis(terms, terms->rank() - 1, width)});
  }

  /// Zero weights are not enough for the extra channels: those might hold infinities.
  static bool is_clean(const Padded& x) { return x.filler && std::abs(to_double(*x.filler)) <= 1; }

  Value padded_cleanly(Value x, const Expr& width) const {
    const auto padded = untrimmed(x);
    return pad_axis(padded && is_clean(*padded) ? padded->value : x, x->rank() - 1, width);
  }

  Value pad_depthwise(Value node, op::Conv conv) {
    const Expr& channels = node->shape.back();
    const Value w = node->operands[1];
    const auto x = untrimmed(node->operands[0]);
    if (channels != conv.groups || w->shape.back() != 1 || !x) return nullptr;
    Shape shape = node->shape;
    shape.back() = x->value->shape.back();
    conv.groups = shape.back().constant();
    // Whatever the extra channels hold stays in them.
    return trimmed(ir::conv(x->value, pad_axis(w, 0, shape.back()), conv, shape), channels,
                   is_clean(*x) ? std::optional<Scalar>(0.0) : std::nullopt);
  }

  /// The order of a product's input channels is free, since the weights can follow. So each part
  /// of a concat keeps the order that it has in memory, and its own padding.
  Value pad_product(Value node) {
    const int last = node->rank() - 1;
    std::vector<Value> inputs;
    std::vector<Value> weights;
    Expr first;
    const Value given = node->operands[0];
    const std::vector<Value> parts = parts_to_pad(given);
    // A concat that is nested, or lies in another order, is better joined anew.
    bool as_they_were =
        ir::keeps_order(given) && parts.size() == ir::source_of(given)->operands.size();
    for (const Value part : parts) {
      const Expr& channels = part->shape.back();
      const Expr order = channel_order(part);
      const Value ordered = with_channel_order(part, order);
      const Expr width = parts.size() > 1 ? part_width(ordered) : input_width(ordered);
      const Value w = ir::slice(node->operands[1], last, first, channels);
      inputs.push_back(padded_cleanly(ordered, width));
      weights.push_back(pad_axis(with_channel_order(w, order), last, width));
      first = first + channels;
      as_they_were &= inputs.back() == part;
    }
    // The rows of a matrix product often go on to a norm, which fuses best if they are not padded.
    Shape shape = node->shape;
    if (node->is<op::Conv>() || mod(shape.back(), 2 * multiple_) != 0) {
      shape.back() = rounded(shape.back());
    }
    // A second concat of the same parts would not serve the first one's other users.
    const Value x = as_they_were ? given : ir::concat(inputs, last);
    if (x == given && shape == node->shape) return nullptr;
    const Value w = pad_axis(ir::concat(weights, last), 0, shape.back());
    const auto* conv = node->as<op::Conv>();
    return trimmed(conv != nullptr ? ir::conv(x, w, *conv, shape) : ir::matmul_transposed(x, w),
                   node->shape.back(), 0.0);
  }

  int64_t multiple_;
  std::unordered_map<Value, Record> padded_;
};

}  // namespace

void pad_channels(Graph& graph, const PassOptions& options) {
  rewrite(graph, ChannelPadder(options.target.channel_multiple));
}

}  // namespace quench::passes
