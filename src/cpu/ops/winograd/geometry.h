#pragma once

#include <algorithm>

#include "cpu/ops/product.h"

/// Winograd's convolution. A tile of outputs is a polynomial product, which is evaluated at a few
/// points, multiplied there, and interpolated. For a 3 x 3 window that takes up to 4 times fewer
/// multiplications. The last one or two axes are transformed; taps along the others add depth.
/// Along a dilated axis, a tile's outputs and the pixels of its patch lie as far apart as the taps.
///
/// The transforms mix all the pixels of a patch, so the rounding errors of its largest reach every
/// output. An output whose own window is far smaller is done again, from that window alone.
namespace quench::cpu::winograd {

constexpr int64_t taps = 3;

inline int64_t points_along(int64_t size) { return size == 1 ? 1 : size + taps - 1; }

/// How tiles cover an axis. Consecutive ones interleave, in groups of `dilation`.
struct TiledAxis {
  int64_t size = 1;
  int64_t dilation = 1;

  int64_t tiles_for(int64_t length) const {
    return length / (size * dilation) * dilation + std::min(length % (size * dilation), dilation);
  }
  int64_t first_output(int64_t tile) const {
    return dilation == 1 ? tile * size : tile / dilation * dilation * size + tile % dilation;
  }
  /// How many places there are from `first` on, before `end`.
  int64_t places_between(int64_t first, int64_t end) const {
    return dilation == 1 || end <= first ? end - first : divide_up(end - first, dilation);
  }
  int64_t outputs_of(int64_t tile, int64_t length) const {
    return std::min(size, places_between(first_output(tile), length));
  }
};

/// What is fixed about a convolution in one form.
struct Geometry {
  Geometry(const WinogradForm& form, const Dims& w, const Dims& dilations)
      : form(form),
        down{form.height, form.height == 1 ? 1 : dilations.end()[-2]},
        across{form.width, dilations.back()},
        outer_window(w.begin() + 1, w.end() - (form.height == 1 ? 2 : 3)),
        channels(w.back()),
        columns(w.front()),
        depth(element_count(outer_window) * channels),
        points(points_along(form.height) * points_along(form.width)) {}

  /// The result's batch and spatial sizes, in tiles.
  Dims grid(Dims result) const {
    result.pop_back();
    result.back() = across.tiles_for(result.back());
    result.end()[-2] = down.tiles_for(result.end()[-2]);
    return result;
  }

  /// Of one tile's transforms, for that many columns.
  double transform_time(int64_t own_columns) const {
    constexpr double each = 16;  // For each channel at each point.
    return each * static_cast<double>(points * (depth + own_columns));
  }

  /// Whether a pixel of the patch is in the window of an output of the tile.
  bool is_in_window(int64_t pixel, int64_t output) const {
    const int64_t row = pixel / points_along(form.width) - output / form.width;
    const int64_t column = pixel % points_along(form.width) - output % form.width;
    return row >= 0 && row < taps && column >= 0 && column < taps;
  }

  WinogradForm form;
  TiledAxis down;
  TiledAxis across;
  Dims outer_window;
  int64_t channels;
  int64_t columns;
  int64_t depth;  ///< Of the product at each point.
  int64_t points;
};

}  // namespace quench::cpu::winograd
