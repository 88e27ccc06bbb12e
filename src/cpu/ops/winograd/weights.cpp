#include "cpu/ops/winograd/weights.h"

#include "base/parallel.h"

namespace quench::cpu::winograd {
namespace {

/// For each point, the factor of each tap. The last point is at infinity.
std::vector<std::vector<double>> weight_factors(int64_t size) {
  if (size == 1) return {{1}};
  const auto [a, b] = winograd_roots;
  const std::vector<double> roots =
      size == 2 ? std::vector<double>{0, 1, -1} : std::vector<double>{0, a, -a, b, -b};
  std::vector<std::vector<double>> factors;
  for (const double root : roots) {
    double divisor = 1;
    for (const double other : roots) divisor *= other == root ? 1 : root - other;
    factors.push_back({1 / divisor, root / divisor, root * root / divisor});
  }
  factors.push_back({0, 0, 1});
  return factors;
}

}  // namespace

Bytes transform_weights(const Geometry& geometry, const float* panels) {
  const auto down = weight_factors(geometry.form.height);
  const auto across = weight_factors(geometry.form.width);
  const int64_t width = simd().panel_width;
  const int64_t length = geometry.channels * width;
  const int64_t slices = divide_up(geometry.columns, width) * element_count(geometry.outer_window);
  const int64_t inner_taps = std::ssize(down.front()) * taps;
  Bytes bytes = Bytes::allocate(byte_size(DType::f32, geometry.points * slices * length));
  auto* const transformed = reinterpret_cast<float*>(bytes.mutable_data());
  parallel_for(slices, [&](int64_t slice, int /*worker*/) {
    std::vector<double> sums;
    for (int64_t point = 0; point < geometry.points; ++point) {
      sums.assign(length, 0);
      for (int64_t tap = 0; tap < inner_taps; ++tap) {
        const double factor =
            down[point / across.size()][tap / taps] * across[point % across.size()][tap % taps];
        const float* const weights = panels + (slice * inner_taps + tap) * length;
        if (factor == 0) continue;
        for (int64_t i = 0; i < length; ++i) sums[i] += factor * weights[i];
      }
      std::ranges::copy(sums, transformed + (point * slices + slice) * length);
    }
  });
  return bytes;
}

}  // namespace quench::cpu::winograd
