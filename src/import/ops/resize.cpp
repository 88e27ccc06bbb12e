#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "import/formulas.h"
#include "import/operators.h"
#include "import/ops/interpolation.h"
#include "ir/folding.h"

namespace quench::importer {
namespace {

// Coordinates are exact fractions, so that no device's rounding decides which pixel is nearest.
struct Fraction {
  Expr numerator;
  Expr denominator = 1;
};

/// The simplest fraction that rounds to the same float: 0.6f means 3/5.
Fraction to_fraction(double value) {
  constexpr double limit = 1 << 20;
  if (!(std::abs(value) < limit)) fail("{} is not a usable scale or coordinate", value);
  // The last two convergents of the continued fraction.
  double p = std::floor(value);
  double q = 1;
  double earlier_p = 1;
  double earlier_q = 0;
  for (double rest = value - p; static_cast<float>(p / q) != static_cast<float>(value);) {
    const double digit = std::floor(1 / rest);
    if (digit * q + earlier_q > limit) break;
    rest = 1 / rest - digit;
    earlier_p = std::exchange(p, digit * p + earlier_p);
    earlier_q = std::exchange(q, digit * q + earlier_q);
  }
  return {static_cast<int64_t>(p), static_cast<int64_t>(q)};
}

Fraction ratio(const Expr& a, const Expr& b) {
  if (b == 0) return {1};
  if (const std::optional<Expr> whole = exact_div(a, b); whole && *whole != 0) return {*whole};
  if (const std::optional<Expr> whole = a == 0 ? std::nullopt : exact_div(b, a)) return {1, *whole};
  return {max(a, 1), max(b, 1)};
}

struct ResizedAxis {
  int axis;
  Expr from;
  Expr to;
  Fraction scale;
  Fraction start{0};  ///< Of the region of interest.
  Fraction end{1};
};

/// The elements of a list, each without axes.
std::vector<Value> elements_of(Value list) {
  if (list->rank() != 1 || !list->size().is_constant() ||
      list->size().constant() > 2 * limits::rank) {
    fail("expected a short list of fixed length, but found the shape {}", to_string(list->shape));
  }
  std::vector<Value> elements;
  for (int64_t i = 0; i < list->size().constant(); ++i) elements.push_back(pick(list, 0, i));
  return elements;
}

/// One that is not a constant is found on the host, during the run. Its numerator is then at least
/// `least`.
Fraction fraction_of(ControlFlow& flow, Value number, int64_t least) {
  if (const std::optional<double> known = symbolic_constant(number)) return to_fraction(*known);
  const auto term = [&](Expr Fraction::*member, int64_t low) {
    const auto read = [member](const Tensor& x) {
      return (to_fraction(to_double(x.get(0))).*member).constant();
    };
    return flow.measure(number, read, {{low, largest_size}, 1});
  };
  return {term(&Fraction::numerator, least), term(&Fraction::denominator, 1)};
}

/// Whether it is a binary fraction of a few digits, such as 2 or 0.75.
bool is_round(double scale) { return std::trunc(scale * 64) == scale * 64; }

/// The size times the scale, rounded down. Unless the scale is round, the product is float32's.
Expr scaled_size(ControlFlow& flow, const Expr& size, Value scale) {
  if (const std::optional<double> known = symbolic_constant(scale)) {
    const auto [p, q] = to_fraction(*known);
    if (is_round(*known)) return floor_div(size * p, q);
    return flow.measure(mul(size_value(flow.graph, size, DType::f32), *known));
  }
  const auto read = [](const Tensor& both) {
    const double length = to_double(both.get(0));
    const double factor = to_double(both.get(1));
    return to_integer(is_round(factor) ? length * factor
                                       : static_cast<float>(length) * static_cast<float>(factor));
  };
  const Value both = stack({size_value(flow.graph, size, DType::f64), cast(scale, DType::f64)}, 0);
  return flow.measure(both, read, {.hint = size.hint()});
}

void scale_axis(ControlFlow& flow, ResizedAxis& axis, Value scale) {
  axis.scale = fraction_of(flow, scale, 1);
  if (provably_less(axis.scale.numerator, 1)) {
    fail("a scale must be positive, but one is {}/{}", axis.scale.numerator,
         axis.scale.denominator);
  }
  axis.to = scaled_size(flow, axis.from, scale);
}

void keep_aspect_ratio(std::vector<ResizedAxis>& axes, bool not_larger) {
  Fraction scale = axes.front().scale;
  for (const ResizedAxis& axis : axes) {
    const Expr is_less = less_than(axis.scale.numerator * scale.denominator,
                                   scale.numerator * axis.scale.denominator);
    const Expr replaces = not_larger ? is_less : 1 - is_less;
    scale = {max(scale.numerator + replaces * (axis.scale.numerator - scale.numerator), 1),
             max(scale.denominator + replaces * (axis.scale.denominator - scale.denominator), 1)};
  }
  for (ResizedAxis& axis : axes) {
    axis.scale = scale;
    axis.to = floor_div(axis.from * scale.numerator * 2 + scale.denominator, scale.denominator * 2);
  }
}

template <typename List>
List with_length(List list, size_t length, std::string_view what) {
  if (list.size() != length) fail("{} must have {} values, not {}", what, length, list.size());
  return list;
}

std::vector<ResizedAxis> resized_axes(const OnnxNode& node) {
  const Value x = node.input(0, 1);
  std::vector<ResizedAxis> axes;
  for (const int axis : node.integers("axes").empty()
                            ? axes_between(0, x->rank())
                            : resolve_axes(node.integers("axes"), x->rank())) {
    axes.push_back({.axis = axis, .from = x->shape[axis]});
  }
  if (!node.has_input(3) || node.input(3)->size() == 0) {
    const std::vector<float> listed = node.reals("scales");
    const Value given =
        listed.empty() ? node.input(node.opset() < 11 ? 1 : 2)
                       : constant(node.graph(), Tensor::of_floats({std::ssize(listed)}, listed));
    const std::vector<Value> scales =
        elements_of(with_shape(given, {std::ssize(axes)}, "the scales"));
    for (size_t i = 0; i < axes.size(); ++i) scale_axis(node.flow(), axes[i], scales[i]);
    return axes;
  }
  const Shape to = with_length(node.sizes(3), axes.size(), "the sizes");
  for (size_t i = 0; i < axes.size(); ++i) {
    node.graph().require_at_least(to[i], 0, "a size may not be negative");
    axes[i].to = to[i];
    axes[i].scale = ratio(to[i], axes[i].from);
  }
  const std::string policy =
      node.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (policy != "stretch") keep_aspect_ratio(axes, policy == "not_larger");
  return axes;
}

/// Resize and Upsample.
class Resize {
 public:
  explicit Resize(const OnnxNode& node)
      : node_(node),
        graph_(node.graph()),
        rank_(node.input(0)->rank()),
        mode_(node.choice("mode", {"nearest", "linear", "bilinear", "cubic"})),
        transformation_(node.opset() < 11
                            ? "asymmetric"
                            : node.choice("coordinate_transformation_mode",
                                          {"half_pixel", "half_pixel_symmetric",
                                           "pytorch_half_pixel", "align_corners", "asymmetric",
                                           "tf_half_pixel_for_nn", "tf_crop_and_resize"})),
        axes_(resized_axes(node)) {
    if (crops()) read_region();
    std::erase_if(axes_, [&](const ResizedAxis& axis) {
      const Expr place = Expr::variable(0, axis.to);
      const auto [numerator, denominator] = source(axis, place);
      const bool keeps_size = axis.from == axis.to;
      return keeps_size && (crops() ? numerator == place * denominator
                                    : axis.scale.numerator == axis.scale.denominator);
    });
  }

  Value result() const {
    const Value x = node_.input(0);
    Value y = x;
    if (mode_ == "nearest") {
      for (const ResizedAxis& axis : axes_) y = nearest(y, axis);
    } else if (mode_ == "cubic" || node_.flag("antialias")) {
      for (const ResizedAxis& axis : axes_) y = filtered(y, axis);
    } else {
      y = linear(x);
    }
    for (const ResizedAxis& axis : axes_) {
      if (crops()) y = select(is_in_input(axis), y, node_.real("extrapolation_value", 0));
    }
    return y->dtype == x->dtype ? y : from_float(y, x->dtype);
  }

 private:
  bool crops() const { return transformation_ == "tf_crop_and_resize"; }

  void read_region() {
    const std::vector<Value> region =
        with_length(elements_of(node_.input(1)), 2 * axes_.size(), "the region");
    for (size_t i = 0; i < axes_.size(); ++i) {
      axes_[i].start = fraction_of(node_.flow(), region[i], -largest_size);
      axes_[i].end = fraction_of(node_.flow(), region[axes_.size() + i], -largest_size);
    }
  }

  /// The coordinate in the input of a place in the output.
  Fraction source(const ResizedAxis& axis, const Expr& place) const {
    const auto& [p, q] = axis.scale;
    const Expr has_several = min(max(axis.to - 1, 0), 1);
    const Expr intervals = max(axis.to - 1, 1);
    if (transformation_ == "half_pixel") return {(place * 2 + 1) * q - p, p * 2};
    if (transformation_ == "pytorch_half_pixel")
      return {((place * 2 + 1) * q - p) * has_several, p * 2};
    if (transformation_ == "half_pixel_symmetric")
      return {(axis.from - 1) * p + (place * 2 + 1 - axis.to) * q, p * 2};
    if (transformation_ == "asymmetric") return {place * q, p};
    if (transformation_ == "tf_half_pixel_for_nn") {
      // A scale of 1 leaves the axis as it is.
      return {(place * 2 + less_than(p, q) + less_than(q, p)) * q, p * 2};
    }
    if (transformation_ == "align_corners") return {place * (axis.from - 1), intervals};
    // A single output samples the middle of the region.
    const Expr halves = place * 2 + 1 - has_several;
    const Expr start = axis.start.numerator * axis.end.denominator;
    const Expr end = axis.end.numerator * axis.start.denominator;
    return {(start * intervals * 2 + (end - start) * halves) * (axis.from - 1),
            axis.start.denominator * axis.end.denominator * intervals * 2};
  }

  /// A function of the source coordinate, for each place on the axis.
  template <typename Function>
  Value per_place(const ResizedAxis& axis, const Function& function) const {
    Shape shape(rank_, 1);
    shape[axis.axis] = axis.to;
    const auto [numerator, denominator] = source(axis, Expr::variable(axis.axis, axis.to));
    return iota(graph_, shape, function(numerator, denominator));
  }

  Value whole_part(const ResizedAxis& axis) const { return per_place(axis, floor_div); }

  Value fraction(const ResizedAxis& axis) const {
    const DType dtype = node_.input(0)->dtype == DType::f64 ? DType::f64 : DType::f32;
    return div(cast(per_place(axis, mod), dtype),
               size_value(graph_, source(axis, 0).denominator, dtype));
  }

  /// Of the source coordinate. It is 0 on a pixel, which then has no part of its neighbours.
  Expr remainder(const ResizedAxis& axis) const {
    const auto [numerator, denominator] = source(axis, Expr::variable(0, axis.to));
    return mod(numerator, denominator);
  }

  Value is_in_input(const ResizedAxis& axis) const {
    return both(less_equal(0, whole_part(axis)),
                less(per_place(axis, ceil_div), size_value(graph_, axis.from)));
  }

  Expr nearest_position(const ResizedAxis& axis, const Expr& place) const {
    const auto [n, d] = source(axis, place);
    const std::string rounding =
        node_.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
    // As ONNX Runtime has it, the early operator sets round up when shrinking, and else down.
    if (node_.opset() < 11) {
      return floor_div(n + (d - 1) * less_than(axis.scale.numerator, axis.scale.denominator), d);
    }
    if (rounding == "floor") return floor_div(n, d);
    if (rounding == "ceil") return ceil_div(n, d);
    return floor_div(n * 2 + d - (rounding == "round_prefer_floor" ? 1 : 0), d * 2);
  }

  Value nearest(Value x, const ResizedAxis& axis) const {
    Shape shape = x->shape;
    shape[axis.axis] = axis.to;
    Index index = variables_over(shape);
    const Expr position = nearest_position(axis, index[axis.axis]);
    graph_.require_at_least(axis.from, min(axis.to, 1), "an empty axis cannot be enlarged");
    if (!suits_an_index(position, axis)) {
      // As u64, the builder cannot turn the positions back into an index.
      const Expr element = nearest_position(axis, Expr::variable(0, axis.to));
      return take(x, axis.axis, cast(iota(graph_, {axis.to}, max(element, 0)), DType::u64));
    }
    index[axis.axis] = max(min(position, axis.from - 1), 0);
    return reindex(x, shape, index);
  }

  /// A view's index may be computed in 32 bits, which the product of two sizes can outgrow.
  bool suits_an_index(const Expr& position, const ResizedAxis& axis) const {
    bool fits = true;
    for_each_atom(position, [&](const Atom& atom) {
      if (atom.kind != Atom::Kind::floor_div || stride_of(atom.a, axis.axis) == Expr(1)) return;
      fits = fits && graph_.assume_at_least(largest_size, substitute(atom.a, axis.axis, axis.to));
    });
    return fits;
  }

  /// All the corners are read from the input, so that nothing in between need be stored.
  Value linear(Value x) const {
    Shape shape = x->shape;
    for (const ResizedAxis& axis : axes_) shape[axis.axis] = axis.to;
    Index index = variables_over(shape);
    std::vector<Taps> taps;
    Shape extents;
    for (const ResizedAxis& axis : axes_) {
      index[axis.axis] = Expr::variable(rank_ + static_cast<int>(extents.size()), axis.from);
      taps.push_back(linear_taps(whole_part(axis), fraction(axis)));
      // As a formula, which a kernel need not wait for, rather than as a folded table.
      taps.back()[1].position =
          per_place(axis, [](const Expr& n, const Expr& d) { return floor_div(n, d) + 1; });
      if (!provably_less(0, remainder(axis))) {
        taps.back()[1].counts = less(0, per_place(axis, mod));
      }
      extents.push_back(axis.from);
    }
    return interpolate(x, shape, index, taps, extents);
  }

  /// One axis, with the taps along a new last axis. Antialiasing widens the filter when shrinking.
  Value filtered(Value x, const ResizedAxis& axis) const {
    const Expr& narrow = axis.scale.numerator;
    const Expr wide = node_.flag("antialias") ? max(axis.scale.denominator, narrow) : narrow;
    const int reach = mode_ == "cubic" ? 2 : 1;
    const Expr radius = wide == narrow ? reach : ceil_div(wide * reach, narrow);
    const Value offsets = sub(count_up(graph_, radius * 2), size_value(graph_, radius - 1));
    const Value positions = add(unsqueeze(whole_part(axis), rank_), offsets);
    const Value fractions = unsqueeze(fraction(axis), rank_);
    const DType dtype = fractions->dtype;
    const Value stretch = div(size_value(graph_, wide, dtype), size_value(graph_, narrow, dtype));
    const Value distances = div(abs(sub(cast(offsets, dtype), fractions)), stretch);
    Value weights = reach == 2 ? cubic_weight(distances, node_.real("cubic_coeff_a", -0.75))
                               : maximum(sub(1, distances), 0);
    if (node_.flag("exclude_outside"))
      weights = select(is_within(positions, axis.from), weights, 0);
    const Value total = sum(weights, {rank_}, true);
    weights = div(weights, select(equal(total, 0), 1, total));

    const Value taps = take(x, axis.axis, reshape(positions, {axis.to, radius * 2}));
    const Value values = as_float(widen(move_axis(taps, axis.axis + 1, rank_)));
    const Value terms = mul(values, cast(weights, values->dtype));
    return sum(select(equal(weights, 0), 0, terms), {rank_}, false);
  }

  const OnnxNode& node_;
  Graph& graph_;
  int rank_;
  std::string mode_;
  std::string transformation_;
  std::vector<ResizedAxis> axes_;  ///< Only those that change.
};

Value resize(const OnnxNode& node) { return Resize(node).result(); }

}  // namespace

Operators resize_operators() { return {{"Resize", resize}, {"Upsample", resize}}; }

}  // namespace quench::importer
