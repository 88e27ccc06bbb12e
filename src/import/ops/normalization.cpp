#include "base/error.h"
#include "import/formulas.h"
#include "import/operators.h"
#include "ir/recipes.h"

namespace quench::importer {
namespace {

struct Standardised {
  Value result;
  Value mean;
  Value variance;
};

double epsilon_of(const OnnxNode& node) { return node.real("epsilon", 1e-5); }

Standardised standardise(Value x, const std::vector<int>& axes, double epsilon) {
  const Value centre = mean(x, axes, true);
  const Value centred = sub(x, centre);
  const Value variance = mean(square(centred), axes, true);
  return {div(centred, sqrt(add(variance, epsilon))), centre, variance};
}

/// Input `i` has a value for each channel of `x`, or, before operator set 9, for each activation.
Value per_channel(const OnnxNode& node, int i, Value x) {
  const Value given = cast(node.input(i, 1), x->dtype);
  const Value values =
      with_shape(given, part_of(x->shape, 1, 1 + given->rank()), "a per-channel input");
  return reshape(values, joined({values->shape, Shape(x->rank() - 1 - values->rank(), 1)}));
}

Value scale_and_shift(const OnnxNode& node, Value x) {
  return add(mul(x, per_channel(node, 1, x)), per_channel(node, 2, x));
}

/// Whether means, counted in standard deviations, are known to be small. A scaled value and the
/// scaled mean then have few leading digits in common, so the mean may become part of the shift.
bool is_near_zero(Value means) {
  constexpr double most_deviations = 16;
  return means->is_fixed() && ir::test_range(means, {.high = most_deviations,
                                                     .groups = means->size().constant(),
                                                     .non_finite_is_above = true})
                                  .is_within();
}

Outputs batch_normalization(const OnnxNode& node) {
  const Value given = node.input(0, 1);
  const Value x = given->rank() == 1 ? unsqueeze(given, 1) : given;
  const Value running_mean = per_channel(node, 3, x);
  const Value running_variance = per_channel(node, 4, x);
  if (!node.flag("training_mode")) {
    const Value deviation = sqrt(add(running_variance, epsilon_of(node)));
    const Value factor = div(per_channel(node, 1, x), deviation);
    if (!is_near_zero(div(running_mean, deviation))) {
      return reshape(add(mul(sub(x, running_mean), factor), per_channel(node, 2, x)), given->shape);
    }
    const Value shift = sub(per_channel(node, 2, x), mul(running_mean, factor));
    return reshape(add(mul(x, factor), shift), given->shape);
  }
  std::vector<int> axes = axes_between(2, x->rank());
  axes.push_back(0);
  const Standardised batch = standardise(x, axes, epsilon_of(node));
  const double momentum = node.real("momentum", 0.9);
  const auto updated = [&](Value running, Value current) {
    return reshape(add(mul(running, momentum), mul(current, 1 - momentum)), {x->shape[1]});
  };
  return {reshape(scale_and_shift(node, batch.result), given->shape),
          updated(running_mean, batch.mean), updated(running_variance, batch.variance)};
}

Value instance_normalization(const OnnxNode& node) {
  const Value x = node.input(0, 2);
  return scale_and_shift(node, standardise(x, axes_between(2, x->rank()), epsilon_of(node)).result);
}

Value group_normalization(const OnnxNode& node) {
  const Value x = node.input(0, 2);
  const int64_t groups = node.integer("num_groups");
  if (groups < 1) fail("the number of groups must be positive, but it is {}", groups);
  const Value grouped = split_axis(x, 1, {groups, floor_div(x->shape[1], groups)});
  const Value result =
      standardise(grouped, axes_between(2, grouped->rank()), epsilon_of(node)).result;
  // Before operator set 21, the scale and the bias have a value for each group.
  if (node.input(1)->size() == groups) return reshape(scale_and_shift(node, result), x->shape);
  return scale_and_shift(node, reshape(result, x->shape));
}

Outputs layer_normalization(const OnnxNode& node) {
  const Value x = node.input(0);
  const auto [standard, centre, variance] =
      standardise(x, axes_between(node.axis(x->rank(), -1), x->rank()), epsilon_of(node));
  Value y = mul(standard, broadcast_to(node.input(1), x->shape));
  if (node.has_input(2)) y = add(y, broadcast_to(node.input(2), x->shape));
  const DType stash = node.dtype("stash_type", DType::f32);
  return {y, cast(centre, stash), cast(div(1, sqrt(add(variance, epsilon_of(node)))), stash)};
}

Value rms_normalization(const OnnxNode& node) {
  const Value x = widen(node.input(0));
  const Value scale = node.input(1);
  const Value power = mean(square(x), axes_between(node.axis(x->rank(), -1), x->rank()), true);
  const Value unit = div(x, sqrt(add(power, epsilon_of(node))));
  return cast(mul(unit, broadcast_to(cast(scale, x->dtype), x->shape)), scale->dtype);
}

Value lp_normalization(const OnnxNode& node) {
  const Value x = node.input(0);
  const std::vector<int> axes = {node.axis(x->rank(), -1)};
  const int64_t p = node.integer("p", 2);
  if (p != 1 && p != 2) fail("p must be 1 or 2, but it is {}", p);
  const Value norm = p == 1 ? sum(abs(x), axes, true) : sqrt(sum(square(x), axes, true));
  return div(x, select(equal(norm, 0), 1, norm));
}

Value mean_variance_normalization(const OnnxNode& node) {
  const Value x = node.input(0);
  std::vector<int> axes =
      resolve_axes(node.has("axes") ? node.integers("axes") : Dims{0, 2, 3}, x->rank());
  if (axes.empty()) axes = axes_between(0, x->rank());
  const Standardised moments = standardise(x, axes, 0);
  return div(sub(x, moments.mean), add(sqrt(moments.variance), node.real("epsilon", 1e-9)));
}

Value local_response_normalization(const OnnxNode& node) {
  const Value x = node.input(0, 2);
  const int64_t size = node.integer("size");
  if (size < 1) fail("the size must be positive, but it is {}", size);
  const Shape shape = joined({x->shape, {size}});
  const Index at = variables_over(shape);
  Index index = part_of(at, 0, x->rank());
  index[1] = at[1] + at.back() - (size - 1) / 2;
  Guard guard;
  add_bounds(guard, index[1], x->shape[1]);
  const Value power = mean(square(reindex(x, shape, index, guard)), {x->rank()}, false);
  return div(x, pow(add(mul(power, node.real("alpha", 1e-4)), node.real("bias", 1)),
                    node.real("beta", 0.75)));
}

}  // namespace

Operators normalization_operators() {
  return {
      {"BatchNormalization", batch_normalization, Types::widened},
      {"GroupNormalization", group_normalization, Types::widened},
      {"InstanceNormalization", instance_normalization, Types::widened},
      {"LRN", local_response_normalization, Types::widened},
      {"LayerNormalization", layer_normalization, Types::widened},
      {"LpNormalization", lp_normalization, Types::widened},
      {"MeanVarianceNormalization", mean_variance_normalization, Types::widened},
      {"RMSNormalization", rms_normalization},
  };
}

}  // namespace quench::importer
