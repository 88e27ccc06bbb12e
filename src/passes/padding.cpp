#include <algorithm>
#include <unordered_map>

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

class ChannelPadder {
 public:
  explicit ChannelPadder(int64_t multiple) : multiple_(multiple) {}

  Value operator()(const Site& site) {
    const Value node = site.node;
    if (!node->reads_inputs || node->rank() == 0) return nullptr;
    if (node->is<op::Pointwise>()) return pad_pointwise(node);
    const auto* conv = node->as<op::Conv>();
    const bool is_dense =
        conv != nullptr ? conv->groups == 1 : node->is<op::MatMul>() && node->rank() == 2;
    return is_dense && node->operands[1]->is_fixed() ? pad_product(node) : nullptr;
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

  Expr rounded(const Expr& channels) const { return ceil_div(channels, multiple_) * multiple_; }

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
    std::vector<Value> operands;
    std::vector<Scalar> fillers;
    for (const Value operand : node->operands) {
      const Padded padded = widened(operand);
      operands.push_back(padded.value);
      if (padded.filler) fillers.push_back(*padded.filler);
    }
    std::optional<Scalar> filler;
    if (fillers.size() == operands.size()) {
      filler = apply_scalar(node->as<op::Pointwise>()->scalar, operands.back()->dtype, node->dtype,
                            fillers);
    }
    return trimmed(ir::rebuild(node, operands), node->shape.back(), filler);
  }

  Value pad_product(Value node) {
    Value x = node->operands[0];
    Value w = node->operands[1];
    const Expr inputs = rounded(w->shape.back());
    Shape shape = node->shape;
    shape.back() = rounded(shape.back());
    if (inputs == w->shape.back() && shape == node->shape) return nullptr;

    // Zero weights are not enough: the extra channels might hold infinities.
    const auto padded = untrimmed(x);
    const bool is_clean = padded && padded->filler && std::abs(to_double(*padded->filler)) <= 1;
    x = is_clean ? padded->value : pad_axis(x, x->rank() - 1, inputs);
    w = pad_axis(pad_axis(w, w->rank() - 1, inputs), 0, shape.back());
    const auto* conv = node->as<op::Conv>();
    return trimmed(conv != nullptr ? ir::conv(x, w, *conv, shape) : ir::matmul_transposed(x, w),
                   node->shape.back(), 0.0);
  }

  int64_t multiple_;
  std::unordered_map<Value, Record> padded_;
};

}  // namespace

void pad_channels(Graph& graph, const PassOptions& options) {
  if (options.target.channel_multiple > 1) {
    rewrite(graph, ChannelPadder(options.target.channel_multiple));
  }
}

}  // namespace quench::passes
