#include "cpu/ops/winograd/tiles.h"

#include <bit>
#include <cmath>

namespace quench::cpu::winograd {
namespace {

float max_or_nan(float a, float b) { return a > b || std::isnan(a) ? a : b; }

/// Whether the errors of a patch's largest pixel would show beside a window of this magnitude.
bool drowns(float largest, float window) {
  constexpr float most_contrast = 64;
  return !std::isnan(window) && !(largest <= most_contrast * window);
}

/// See PatchMagnitudes.
float magnitude_of(const float* pixel, int64_t channels) {
  int32_t most = 0;
  for (int64_t i = 0; i < channels; ++i)
    most = std::max(most, std::bit_cast<int32_t>(std::abs(pixel[i])));
  return std::bit_cast<float>(most);
}

}  // namespace

template <typename Visit>
void Tiles::for_each_patch(const Odometer& tile, const Visit& visit) const {
  Odometer tap(geometry_.outer_window, 0);
  for (int64_t depth = 0; depth < geometry_.depth; depth += geometry_.channels, tap.advance()) {
    Pixels pixels;
    pixels.fill(zeros_.data());
    if (const std::optional<int64_t> origin = plane_under(tile, tap)) {
      find_pixels(tile, *origin, pixels.data());
    }
    visit(pixels, depth);
  }
}

void Tiles::transform_inputs(int64_t first, int64_t count, const Planes& points,
                             Drowned* drowned) const {
  Odometer tile(grid_, first);
  for (int64_t row = 0; row < count; ++row, tile.advance()) {
    PatchMagnitudes all;
    for_each_patch(tile, [&](const Pixels& pixels, int64_t depth) {
      const PatchMagnitudes own = geometry_.form.to_points(
          pixels.data(), geometry_.channels, points.row(0, row) + depth, points.plane_pitch);
      all = {max_or_nan(all.largest, own.largest), std::max(all.least_central, own.least_central)};
    });
    drowned[row] = drowns(all.largest, all.least_central) ? find_drowned(tile) : Drowned();
  }
}

void Tiles::transform_window(int64_t tile, int64_t output, const Planes& points,
                             int64_t row) const {
  for_each_patch(Odometer(grid_, tile), [&](Pixels pixels, int64_t depth) {
    for (int64_t pixel = 0; pixel < geometry_.points; ++pixel) {
      if (!geometry_.is_in_window(pixel, output)) pixels[pixel] = zeros_.data();
    }
    geometry_.form.to_points(pixels.data(), geometry_.channels, points.row(0, row) + depth,
                             points.plane_pitch);
  });
}

Drowned Tiles::find_drowned(const Odometer& tile) const {
  std::array<float, most_points> magnitudes = {};
  float largest = 0;
  for_each_patch(tile, [&](const Pixels& pixels, int64_t /*depth*/) {
    for (int64_t i = 0; i < geometry_.points; ++i) {
      if (pixels[i] == zeros_.data()) continue;
      magnitudes[i] = max_or_nan(magnitudes[i], magnitude_of(pixels[i], geometry_.channels));
      largest = max_or_nan(largest, magnitudes[i]);
    }
  });
  const WinogradForm& form = geometry_.form;
  const int64_t rows = geometry_.down.outputs_of(tile[last_ - 1], result_[last_ - 1]);
  const int64_t columns = geometry_.across.outputs_of(tile[last_], result_[last_]);
  const int64_t window_rows = form.height == 1 ? 1 : taps;
  Drowned drowned;
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      float window = 0;
      for (int64_t tap = 0; tap < window_rows * taps; ++tap) {
        window = max_or_nan(
            window, magnitudes[(i + tap / taps) * points_along(form.width) + j + tap % taps]);
      }
      if (!drowns(largest, window)) continue;
      (window == 0 ? drowned.zero : drowned.again) |= 1U << (i * form.width + j);
    }
  }
  return drowned;
}

std::optional<int64_t> Tiles::plane_under(const Odometer& tile, const Odometer& tap) const {
  int64_t offset = tile[0] * input_.strides[0];
  for (size_t axis = 0; axis < geometry_.outer_window.size(); ++axis) {
    const int64_t at = tile[axis + 1] * conv_.strides[axis] + tap[axis] * conv_.dilations[axis] -
                       input_.pads[axis];
    if (at < 0 || at >= input_.sizes[axis + 1]) return std::nullopt;
    offset += at * input_.strides[axis + 1];
  }
  return offset;
}

Tiles::Reach Tiles::reach_along(size_t axis, const Odometer& tile, const TiledAxis& tiled) const {
  if (tiled.size == 1) return {};
  const int64_t corner = tiled.first_output(tile[axis]) - input_.pads[axis - 1];
  const int64_t needed = tiled.outputs_of(tile[axis], result_[axis]) + taps - 1;
  return {corner * input_.strides[axis], tiled.dilation * input_.strides[axis],
          std::max<int64_t>(tiled.places_between(corner, 0), 0),
          std::min(needed, tiled.places_between(corner, input_.sizes[axis]))};
}

void Tiles::find_pixels(const Odometer& tile, int64_t origin, const float** pixels) const {
  const Reach down = reach_along(last_ - 1, tile, geometry_.down);
  const Reach across = reach_along(last_, tile, geometry_.across);
  origin += down.offset + across.offset;
  for (int64_t i = down.begin; i < down.end; ++i) {
    for (int64_t j = across.begin; j < across.end; ++j) {
      pixels[i * points_along(geometry_.form.width) + j] =
          input_.data + (origin + i * down.stride + j * across.stride);
    }
  }
}

}  // namespace quench::cpu::winograd
