// (s a) (t w)  ->  (s t) (a w), where a and w are codes (see codes.h).

#include <array>
#include <cmath>
#include <numeric>

#include "passes/codes.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

using ir::is_op;

/// The numbers that a weight's code may be.
struct Format {
  double least;
  double greatest;
  ScalarOp rounding;

  double nearest(double x) const {
    const std::array<Scalar, 1> operand = {std::clamp(x, least, greatest)};
    return to_double(apply_scalar(rounding, DType::f32, DType::f32, operand));
  }
};

constexpr Format signed_bytes = {-128, 127, ScalarOp::round};
constexpr Format fp8 = {-largest_e4m3, largest_e4m3, ScalarOp::round_e4m3};

/// codes * scale, both of one shape.
struct Quantized {
  Value codes = nullptr;
  Value scale = nullptr;
  bool is_scaled = true;  ///< Rather than just whole numbers.
};

/// Looks through a view, and through the casts to and from a half-precision model's own type.
std::optional<Quantized> as_quantized(Value operand) {
  const op::Reindex view = ir::view_of(operand);
  if (!view.guard.empty() && to_double(view.fill) != 0) return std::nullopt;
  Value source = ir::source_of(operand);
  if (is_op(source, ScalarOp::cast) && is_half(source->operands[0]->dtype) &&
      is_float(source->dtype)) {
    return as_quantized(ir::reindex(source->operands[0], operand->shape, view.index, view.guard));
  }
  if (is_half(source->dtype) && is_op(source, ScalarOp::cast)) source = source->operands[0];
  if (source->dtype != DType::f32) return std::nullopt;

  Quantized parts = {source, ir::full(*source->graph, DType::f32, source->shape, 1.0)};
  if (is_op(source, ScalarOp::mul)) parts = {source->operands[0], source->operands[1]};
  if (!ir::source_of(parts.scale)->is_fixed()) return std::nullopt;
  if (!whole_range(parts.codes) && !is_e4m3(parts.codes)) return std::nullopt;
  // Only the codes need the guard, unless the scale changes along the axes that it protects.
  const std::vector<bool> varies = ir::varying_axes(parts.scale);
  Guard unproved;
  for (size_t axis = 0; axis < varies.size(); ++axis) {
    if (varies[axis]) add_bounds(unproved, view.index[axis], source->shape[axis]);
  }
  if (!view.guard.empty() && !unproved.empty()) return std::nullopt;
  return Quantized{ir::reindex(parts.codes, operand->shape, view.index, view.guard),
                   ir::reindex(parts.scale, operand->shape, view.index),
                   is_op(source, ScalarOp::mul)};
}

std::vector<int> axes_after_first(Value value) {
  std::vector<int> axes(value->rank() - 1);
  std::iota(axes.begin(), axes.end(), 1);
  return axes;
}

/// With a scale for each filter.
Quantized quantize_weights(Value weights, const Format& format) {
  constexpr double least_scale = 1e-30;  // For a filter of zeros.
  const Value w = ir::cast(weights, DType::f32);
  const Value largest =
      ir::reduce(ReduceOp::max, ir::apply(ScalarOp::abs, w), axes_after_first(w), true);
  const Value scale = ir::maximum(ir::div(largest, format.greatest), least_scale);
  const Value clamped =
      ir::minimum(ir::maximum(ir::div(w, scale), -format.greatest), format.greatest);
  return {ir::apply(format.rounding, clamped), ir::broadcast_to(scale, w->shape)};
}

/// The step of which every element is a multiple that is a code.
std::optional<double> common_step(std::span<const double> filter, const Format& format) {
  constexpr double rounding = 1e-6;
  const double largest =
      std::abs(std::ranges::max(filter, {}, [](double w) { return std::abs(w); }));
  for (auto steps = static_cast<int>(-format.least); steps > 0; --steps) {
    const double step = largest > 0 ? largest / steps : 1;
    const auto is_code = [&](double w) {
      return std::abs(w / step - format.nearest(w / step)) <= rounding * std::abs(w / step);
    };
    if (std::ranges::all_of(filter, is_code)) return step;
  }
  return std::nullopt;
}

/// The builder multiplies small codes by their scales at once. This takes them apart again.
std::optional<Quantized> recover_codes(Value weights, const Format& format) {
  constexpr double small = 1 << 12;
  const Value source = ir::source_of(weights);
  if (!source->is<op::Constant>() || ir::typical_size(source) > small) return std::nullopt;
  const std::optional<Tensor> tensor = ir::known_tensor(weights);
  if (!tensor || tensor->size() == 0) return std::nullopt;
  const Tensor codes = Tensor::allocate(DType::f32, tensor->dims);
  Dims column(tensor->dims.size(), 1);
  column[0] = tensor->dims[0];
  const Tensor steps = Tensor::allocate(DType::f32, column);
  std::vector<double> filter(tensor->size() / steps.size());
  for (int64_t i = 0, at = 0; i < steps.size(); ++i) {
    for (int64_t j = 0; j < std::ssize(filter); ++j) filter[j] = to_double(tensor->get(at + j));
    const std::optional<double> step = common_step(filter, format);
    if (!step) return std::nullopt;
    steps.set(i, *step);
    for (const double w : filter) codes.set(at++, format.nearest(w / *step));
  }
  Graph& graph = *weights->graph;
  return Quantized{ir::constant(graph, codes),
                   ir::broadcast_to(ir::constant(graph, steps), weights->shape)};
}

/// One scale for each filter, if that is all there are.
Value filter_scales(Value scale) {
  std::vector<bool> axes = ir::varying_axes(scale);
  if (std::find(axes.begin() + 1, axes.end(), true) != axes.end()) return nullptr;
  axes[0] = true;
  return ir::reshape(ir::narrow(scale, axes), {scale->shape[0]});
}

/// The node's product of other operands. What a convolution pads with becomes `zero`.
Value multiply(Value node, Value a, Value w, double zero) {
  const auto* found = node->as<op::Conv>();
  if (found == nullptr) return ir::matmul_transposed(a, w);
  op::Conv conv = *found;
  Shape before(a->rank());
  Shape after(a->rank());
  for (size_t i = 0; zero != 0 && i < conv.pads.size(); ++i) {
    const Expr reach =
        (node->shape[i + 1] - 1) * conv.strides[i] + (w->shape[i + 1] - 1) * conv.dilations[i] + 1;
    before[i + 1] = std::exchange(conv.pads[i], 0);
    after[i + 1] = max(reach - before[i + 1] - a->shape[i + 1], 0);
  }
  return ir::conv(ir::pad(a, before, after, zero), w, conv, node->shape);
}

/// What each filter loses on a typical input by being rounded, or null if that is not known. Inputs
/// seldom have a mean of zero, so this is most of the error of quantized weights.
Value mean_loss(Value node, const Quantized& rounded, const InputMeans& known) {
  const auto found = node->origin ? known.find(node->origin->tensor) : known.end();
  const Value w = ir::cast(node->operands[1], DType::f32);
  if (found == known.end() || w->shape.back() != std::ssize(found->second)) return nullptr;
  const Value means =
      ir::constant(*node->graph, Tensor::of_floats({std::ssize(found->second)}, found->second));
  const Value losses = ir::mul(ir::sub(w, ir::mul(rounded.codes, rounded.scale)), means);
  return ir::reduce(ReduceOp::sum, losses, axes_after_first(w), false);
}

/// With a scale for each filter, if that is how the model has them or if they may be rounded.
std::optional<Quantized> weights_in(const Format& format, Value weights,
                                    const Precisions& precisions) {
  const auto w = as_quantized(weights);
  const bool fits =
      w && (format.rounding == fp8.rounding ? is_e4m3(w->codes) : code_type(w->codes) == DType::i8);
  if (fits && filter_scales(w->scale) != nullptr) return w;
  return precisions.quantizes_weights ? quantize_weights(weights, format)
                                      : recover_codes(weights, format);
}

Value as_product_of_codes(Value node, const PassOptions& options) {
  const Precisions& precisions = options.precision;
  const auto* conv = node->as<op::Conv>();
  if ((conv == nullptr && !node->is<op::MatMul>()) || !node->reads_inputs) return nullptr;
  const auto a = as_quantized(node->operands[0]);
  if (!a || multiplies_codes(node)) return nullptr;
  const bool is_fp8 = is_e4m3(a->codes);
  const auto refuse = [&](std::string_view reason) -> Value {
    const bool is_quantized = a->is_scaled || is_fp8 || whole_range(node->operands[1]);
    if (is_quantized && node->origin && options.stays_in_floats) {
      options.stays_in_floats(*node->origin, reason);
    }
    return nullptr;
  };
  if (conv != nullptr && conv->groups != 1) return refuse("it has groups");
  if (!node->operands[1]->is_fixed()) return refuse("its weights are computed at run time");
  if (conv == nullptr && node->rank() != 2) return refuse("its weights are a batch of matrices");
  if (precisions.pinned(node->origin).arithmetic) return nullptr;
  if (!a->is_scaled && !is_fp8 && !precisions.quantizes) return nullptr;
  const auto scale = ir::known_uniform(a->scale);
  if (!scale) return refuse("its input has more than one scale");
  const auto range = whole_range(a->codes);
  // A zero point moves the codes out of a byte's range. Moving them back costs a bias.
  const double shift = !range || code_type(a->codes) ? 0 : -range->low;
  if (!is_fp8 && (!range || !(range->high - range->low <= 255) || shift < 0 || shift > 255)) {
    return refuse("its input is not bytes with one fixed zero point");
  }

  const auto w = weights_in(is_fp8 ? fp8 : signed_bytes, node->operands[1], precisions);
  if (!w) {
    return refuse(is_fp8 ? "its weights are not FP8 with a scale for each output channel"
                         : "its weights are not signed bytes with a scale for each output channel");
  }
  const Value factors = ir::mul(filter_scales(w->scale), to_double(*scale));
  Value result = ir::mul(multiply(node, ir::add(a->codes, shift), w->codes, shift), factors);
  if (shift != 0) {
    const Value sums = ir::reduce(ReduceOp::sum, w->codes, axes_after_first(w->codes), false);
    result = ir::add(result, ir::mul(ir::mul(sums, -shift), factors));
  }
  if (const Value loss = mean_loss(node, *w, precisions.input_means))
    result = ir::add(result, loss);
  return ir::cast(result, node->dtype);
}

/// Queries and keys in FP8 give their scales to that of the scores.
Value as_attention_of_codes(Value node) {
  const auto q = as_quantized(node->operands[0]);
  const auto k = as_quantized(node->operands[1]);
  if (!q || !k || !is_e4m3(q->codes) || !is_e4m3(k->codes)) return nullptr;
  const auto q_scale = ir::known_uniform(q->scale);
  const auto k_scale = ir::known_uniform(k->scale);
  if (!q_scale || !k_scale) return nullptr;
  const Value scale = ir::mul(node->operands[3], to_double(*q_scale) * to_double(*k_scale));
  return ir::attention(q->codes, k->codes, node->operands[2], scale, node->operands[4],
                       *node->as<op::Attention>());
}

/// Codes that are cast to a byte and back are as they were.
Value without_round_trip(Value node) {
  if (!is_op(node, ScalarOp::cast) || !is_op(node->operands[0], ScalarOp::cast)) return nullptr;
  const DType byte = node->operands[0]->dtype;
  const Value codes = node->operands[0]->operands[0];
  const auto range = codes->dtype == node->dtype ? whole_range(codes) : std::nullopt;
  const double low = byte == DType::i8 ? -128 : 0;
  const bool fits = range && range->low >= low && range->high <= low + 255;
  return fits && (byte == DType::i8 || byte == DType::u8) ? codes : nullptr;
}

/// A bound on the magnitudes of a formula over codes and whole constants, and at least 1. Infinite
/// for any other.
double whole_bound(Value value, int depth = 12) {
  constexpr double small = 1 << 16;
  if (code_type(value)) return 255;
  if (depth == 0 || (value->dtype != DType::f32 && value->dtype != DType::i32)) return INFINITY;
  const auto of = [&](size_t i) { return whole_bound(value->operands[i], depth - 1); };
  const auto magnitude = [](Scalar x) {
    return to_double(x) == std::round(to_double(x)) ? std::abs(to_double(x)) : INFINITY;
  };
  const auto count = [](std::span<const Expr> sizes) {
    return std::max(static_cast<double>(product(sizes).range().max), 1.0);
  };
  if (const auto* constant = value->as<op::Constant>()) {
    if (ir::typical_size(value) > small) return INFINITY;
    double bound = 1;
    for (int64_t i = 0; i < constant->tensor().size(); ++i) {
      bound = std::max(bound, magnitude(constant->tensor().get(i)));
    }
    return bound;
  }
  if (const auto* view = value->as<op::Reindex>()) {
    return std::max(whole_bound(value->operands[0], depth), magnitude(view->fill));
  }
  if (const auto* sum = value->as<op::Reduce>(); sum != nullptr && sum->combine == ReduceOp::sum) {
    return count(std::span(value->operands[0]->shape).last(sum->axes)) * of(0);
  }
  if (value->is<op::MatMul>() || value->is<op::Conv>()) {
    const std::span<const Expr> weights = value->operands[1]->shape;
    return count(value->is<op::Conv>() ? weights.subspan(1) : weights.last(1)) * of(0) * of(1);
  }
  if (ir::is_any_op(value, {ScalarOp::cast, ScalarOp::neg})) return of(0);
  if (is_op(value, ScalarOp::mul)) return of(0) * of(1);
  return ir::is_any_op(value, {ScalarOp::add, ScalarOp::sub}) ? of(0) + of(1) : INFINITY;
}

/// The f32 value that an i32 one equals, if that is a constant or an integer operator's sums. One
/// addition of those `may_round`, since it rounds just as the cast of its exact result would.
Value sums_as_floats(Value sums, bool may_round) {
  if (const auto* view = sums->as<op::Reindex>()) {
    const Value source =
        view->guard.empty() ? sums_as_floats(sums->operands[0], may_round) : nullptr;
    return source != nullptr ? ir::reindex(source, sums->shape, view->index) : nullptr;
  }
  if (sums->is<op::Constant>()) {
    return whole_bound(sums) <= 0x1p24 ? ir::cast(sums, DType::f32) : nullptr;
  }
  if (is_op(sums, ScalarOp::add) && may_round) {
    const Value a = sums_as_floats(sums->operands[0], false);
    const Value b = sums_as_floats(sums->operands[1], false);
    return a != nullptr && b != nullptr ? ir::add(a, b) : nullptr;
  }
  const bool is_operators = sums->origin && sums->origin->needs_float32;
  if (!is_operators || !is_op(sums, ScalarOp::cast)) return nullptr;
  const Value floats = sums->operands[0];
  return floats->dtype == DType::f32 && whole_bound(floats) < 0x1p31 ? floats : nullptr;
}

}  // namespace

void multiply_codes(Graph& graph, const PassOptions& options) {
  rewrite(graph, [&](const Site& site) {
    const Value node = site.node;
    if (node->is<op::Attention>()) return as_attention_of_codes(node);
    if (!is_op(node, ScalarOp::cast)) return as_product_of_codes(node, options);
    if (node->dtype == DType::f32 && node->operands[0]->dtype == DType::i32) {
      return sums_as_floats(node->operands[0], true);
    }
    return options.precision.quantizes ? without_round_trip(node) : nullptr;
  });
}

}  // namespace quench::passes
