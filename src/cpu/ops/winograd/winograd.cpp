#include "cpu/ops/winograd/winograd.h"

#include <cmath>

#include "cpu/ops/winograd/step.h"

namespace quench::cpu {
namespace {

using winograd::Geometry;

constexpr size_t most_spatial_axes = 3;

bool fits(const WinogradForm& form, const ConvTask& task, const Dims& w) {
  const size_t rank = w.size() - 2;
  const size_t transformed = form.height == 1 ? 1 : 2;
  if (task.conv.groups != 1 || rank < transformed || w.back() < widest_vector) return false;
  for (size_t axis = rank - transformed; axis < rank; ++axis) {
    if (w[axis + 1] != winograd::taps || task.conv.strides[axis] != 1) return false;
  }
  return true;
}

/// Whole weights may come with whole inputs, whose sums the plain product gives exactly.
bool has_fractions(const Tensor& weights) {
  for (int64_t i = 0, count = weights.size(); i < count; ++i) {
    const double weight = to_double(weights.get(i));
    if (weight != std::trunc(weight)) return true;
  }
  return false;
}

/// The rough time of a product, in multiplications. Fetching a weight from memory costs as much as
/// using it for some rows, and the two partly overlap.
double product_cost(double rows, double weights) {
  const double rows_per_fetch = simd().lanes == widest_vector ? 16 : 10;
  return weights * std::hypot(rows, rows_per_fetch);
}

double cost_of(const Geometry& geometry, const Dims& result) {
  const auto tiles = static_cast<double>(element_count(geometry.grid(result)));
  const int64_t padded_columns = round_up(geometry.columns, widest_vector / 2);
  const auto columns = static_cast<double>(padded_columns);
  const auto depth = static_cast<double>(geometry.depth);
  return static_cast<double>(geometry.points) * product_cost(tiles, depth * columns) +
         tiles * geometry.transform_time(padded_columns);
}

/// The part of the taps that the plain product multiplies. It skips padding, which counts where
/// the taps lie far apart.
double share_inside(const ConvTask& task, const Dims& w, const Dims& result) {
  double share = 1;
  for (size_t axis = 0; axis < task.conv.dilations.size(); ++axis) {
    if (task.conv.dilations[axis] == 1 || task.conv.strides[axis] != 1) continue;
    const int64_t length = task.result[axis + 1].hint();
    int64_t inside = 0;
    for (int64_t tap = 0; tap < w[axis + 1]; ++tap) {
      const int64_t first = tap * task.conv.dilations[axis] - task.conv.pads[axis].hint();
      const int64_t end = std::min(first + length, task.x.shape[axis + 1].hint());
      inside += std::max<int64_t>(end - std::max<int64_t>(first, 0), 0);
    }
    share *= static_cast<double>(inside) /
             static_cast<double>(w[axis + 1] * std::max(length, result[axis + 1]));
  }
  return share;
}

}  // namespace

bool add_winograd(StepList& steps, const ConvTask& task, const Body& body) {
  const Buffer& weights = steps.buffers()[task.w.buffer];
  if (weights.kind != Buffer::Kind::constant || !task.w.offset.is_constant()) return false;
  const Dims w = static_dims(task.w.shape).value();
  Dims result;
  // Beyond this size the costs are all in proportion.
  for (const Expr& size : task.result) result.push_back(std::clamp<int64_t>(size.hint(), 1, 1024));
  if (result.size() > most_spatial_axes + 2) return false;
  const auto rows = static_cast<double>(element_count(Dims(result.begin(), result.end() - 1)));

  // It must gain enough to be worth its larger weights and rounding errors.
  constexpr double least_gain = 1.15;
  const int64_t depth = element_count(Dims(w.begin() + 1, w.end()));
  const auto plain = static_cast<double>(depth * round_up(w.front(), widest_vector / 2));
  double least = product_cost(rows * share_inside(task, w, result), plain) / least_gain;
  std::optional<Geometry> best;
  for (const WinogradForm& form : simd().winograd_forms) {
    if (!fits(form, task, w)) continue;
    const Geometry geometry(form, w, task.conv.dilations);
    if (const double cost = cost_of(geometry, result); cost < least) {
      least = cost;
      best = geometry;
    }
  }
  if (!best || !steps.relies_on({task.w.buffer, has_fractions})) return false;
  steps.add(winograd::make_step(steps, task, body, *best));
  return true;
}

}  // namespace quench::cpu
