#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cpu/ops/winograd/geometry.h"

namespace quench::cpu::winograd {

constexpr int64_t most_points = 36;

using Pixels = std::array<const float*, most_points>;
/// Bit i * width + j stands for the output in row i and column j of a tile.
using Outputs = uint16_t;

/// The outputs of a tile whose windows are too small beside its patch.
struct Drowned {
  Outputs again = 0;
  Outputs zero = 0;  ///< Their windows hold only zeros, as beyond the end of a masked sequence.
};

/// A matrix for each point, in scratch memory.
struct Planes {
  Planes(int64_t points, int64_t rows, int64_t columns, Scratch& scratch)
      : row_pitch(round_up(columns, widest_vector)),
        plane_pitch(pitch_for(rows * row_pitch)),
        data(scratch.take<float>(points * plane_pitch)) {}

  float* row(int64_t point, int64_t row) const {
    return data + point * plane_pitch + row * row_pitch;
  }
  Planes from(int64_t first_row) const {
    Planes rest = *this;
    rest.data = row(0, first_row);
    return rest;
  }

  int64_t row_pitch;
  int64_t plane_pitch;
  float* data;
};

/// The tiles of one run.
class Tiles {
 public:
  Tiles(const Geometry& geometry, const Strided& x, const op::Conv& conv, const Shape& result,
        const Frame& frame)
      : geometry_(geometry),
        conv_(conv),
        input_(x, conv.pads, frame),
        result_(evaluate(result, frame.symbols)),
        grid_(geometry.grid(result_)),
        last_(grid_.size() - 1),
        zeros_(geometry.channels) {}

  int64_t count() const { return element_count(grid_); }

  /// Fills points[point, tile, depth], and for each tile finds the outputs to do again.
  void transform_inputs(int64_t first, int64_t count, const Planes& points, Drowned* drowned) const;

  /// Fills a row of `points` from the window of one output, with zeros around it.
  void transform_window(int64_t tile, int64_t output, const Planes& points, int64_t row) const;

  /// From sums[point, tile, column]. Each tile goes to `mend`, with its pitches. Neighbouring tiles
  /// then make a strip, whose lines go to `take`.
  template <typename Mend, typename Take>
  void transform_sums(int64_t first, int64_t count, const Planes& sums, int64_t columns,
                      const Mend& mend, const Take& take, Scratch& scratch) const {
    const WinogradForm& form = geometry_.form;
    const int64_t pitch = round_up(columns, simd().lanes);
    const int64_t longest = std::max<int64_t>(tile_lanes / (form.width * pitch), 1);
    const int64_t strip_pitch = pitch_for(longest * form.width * pitch);
    auto* const strip = scratch.take<float>(form.height * strip_pitch);
    const int64_t height = result_[last_ - 1];
    const int64_t width = result_[last_];
    const int64_t dilation = geometry_.across.dilation;
    for (int64_t done = 0; done < count;) {
      const int64_t across = (first + done) % grid_[last_];
      const int64_t line = (first + done) / grid_[last_];
      int64_t tiles = std::min({longest, count - done, grid_[last_] - across});
      if (dilation > 1) tiles = std::min(tiles, dilation - across % dilation);
      for (int64_t i = 0; i < tiles; ++i, ++done) {
        float* const tile = strip + i * form.width * pitch;
        form.from_points(sums.row(0, done), sums.plane_pitch, columns, tile, strip_pitch, pitch);
        mend(done, tile, strip_pitch, pitch);
      }
      const int64_t plane = line / grid_[last_ - 1];
      const int64_t down = line % grid_[last_ - 1];
      const int64_t left = geometry_.across.first_output(across);
      for (int64_t i = 0; i < geometry_.down.outputs_of(down, height); ++i) {
        const int64_t y = geometry_.down.first_output(down) + i * geometry_.down.dilation;
        const int64_t start = (plane * height + y) * width;
        float* const results = strip + i * strip_pitch;
        if (dilation == 1) {
          take({start + left, std::min(tiles * form.width, width - left), pitch}, results);
          continue;
        }
        // Neighbouring pixels are then the same output of neighbouring tiles.
        for (int64_t j = 0, x = left; j < form.width && x < width; ++j, x += dilation) {
          take({start + x, std::min(tiles, width - x), form.width * pitch}, results + j * pitch);
        }
      }
    }
  }

 private:
  /// Calls `visit(pixels, depth)` for each tap along the axes that are not transformed.
  template <typename Visit>
  void for_each_patch(const Odometer& tile, const Visit& visit) const;

  Drowned find_drowned(const Odometer& tile) const;

  /// The offset along the axes that are not transformed, unless that is in the padding.
  std::optional<int64_t> plane_under(const Odometer& tile, const Odometer& tap) const;

  /// A tile's points along an axis: the first one's offset, and those that are in the input.
  struct Reach {
    int64_t offset = 0;
    int64_t stride = 0;
    int64_t begin = 0;
    int64_t end = 1;
  };

  Reach reach_along(size_t axis, const Odometer& tile, const TiledAxis& tiled) const;

  void find_pixels(const Odometer& tile, int64_t origin, const float** pixels) const;

  const Geometry& geometry_;
  const op::Conv& conv_;
  PaddedInput<float> input_;
  Dims result_;
  Dims grid_;
  size_t last_;
  std::vector<float> zeros_;
};

}  // namespace quench::cpu::winograd
