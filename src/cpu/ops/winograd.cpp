// Winograd's convolution. A tile of outputs is a polynomial product, which is evaluated at a few
// points, multiplied there, and interpolated. For a 3 x 3 window that takes up to 4 times fewer
// multiplications. The last one or two axes are transformed; taps along the others add depth.
// Along a dilated axis, a tile's outputs and the pixels of its patch lie as far apart as the taps.
//
// The transforms mix all the pixels of a patch, so the rounding errors of its largest reach every
// output. An output whose own window is far smaller is done again, from that window alone.

#include "cpu/ops/winograd.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "cpu/ops/product.h"

namespace quench::cpu {
namespace {

constexpr int64_t taps = 3;
constexpr int64_t most_points = 36;
constexpr int64_t most_outputs = 16;
constexpr size_t most_spatial_axes = 3;

using Pixels = std::array<const float*, most_points>;
/// Bit i * width + j stands for the output in row i and column j of a tile.
using Outputs = uint16_t;

/// The outputs of a tile whose windows are too small beside its patch.
struct Drowned {
  Outputs again = 0;
  Outputs zero = 0;  ///< Their windows hold only zeros, as beyond the end of a masked sequence.
};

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

int64_t points_along(int64_t size) { return size == 1 ? 1 : size + taps - 1; }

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

// The weights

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

/// From panels[panel, outer tap, tap, channel, column] to [point, panel, outer tap, channel,
/// column].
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

// Running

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

/// Room for the outputs of a tile that are done one by one, each as a tile of its own.
struct Windows {
  Windows(const Geometry& geometry, int64_t columns, Scratch& scratch)
      : form(geometry.form),
        columns(columns),
        points(geometry.points, most_outputs, geometry.depth, scratch),
        sums(geometry.points, most_outputs, columns, scratch),
        tile(scratch.take<float>(most_outputs * sums.row_pitch)) {}

  /// Each row of the sums gives the next of these outputs.
  void write(Outputs outputs, float* results, int64_t row_pitch, int64_t pixel_pitch) const {
    for (int64_t row = 0; outputs != 0; outputs &= outputs - 1, ++row) {
      const int output = std::countr_zero(outputs);
      form.from_points(sums.row(0, row), sums.plane_pitch, columns, tile,
                       form.width * sums.row_pitch, sums.row_pitch);
      std::copy_n(tile + output * sums.row_pitch, columns,
                  results + output / form.width * row_pitch + output % form.width * pixel_pitch);
    }
  }

  WinogradForm form;
  int64_t columns;
  Planes points;
  Planes sums;
  float* tile;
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
  void transform_inputs(int64_t first, int64_t count, const Planes& points,
                        Drowned* drowned) const {
    Odometer tile(grid_, first);
    for (int64_t row = 0; row < count; ++row, tile.advance()) {
      PatchMagnitudes all;
      for_each_patch(tile, [&](const Pixels& pixels, int64_t depth) {
        const PatchMagnitudes own = geometry_.form.to_points(
            pixels.data(), geometry_.channels, points.row(0, row) + depth, points.plane_pitch);
        all = {max_or_nan(all.largest, own.largest),
               std::max(all.least_central, own.least_central)};
      });
      drowned[row] = drowns(all.largest, all.least_central) ? find_drowned(tile) : Drowned();
    }
  }

  /// Fills a row of `points` from the window of one output, with zeros around it.
  void transform_window(int64_t tile, int64_t output, const Planes& points, int64_t row) const {
    for_each_patch(Odometer(grid_, tile), [&](Pixels pixels, int64_t depth) {
      for (int64_t pixel = 0; pixel < geometry_.points; ++pixel) {
        if (!geometry_.is_in_window(pixel, output)) pixels[pixel] = zeros_.data();
      }
      geometry_.form.to_points(pixels.data(), geometry_.channels, points.row(0, row) + depth,
                               points.plane_pitch);
    });
  }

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
  void for_each_patch(const Odometer& tile, const Visit& visit) const {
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

  Drowned find_drowned(const Odometer& tile) const {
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

  /// The offset along the axes that are not transformed, unless that is in the padding.
  std::optional<int64_t> plane_under(const Odometer& tile, const Odometer& tap) const {
    int64_t offset = tile[0] * input_.strides[0];
    for (size_t axis = 0; axis < geometry_.outer_window.size(); ++axis) {
      const int64_t at = tile[axis + 1] * conv_.strides[axis] + tap[axis] * conv_.dilations[axis] -
                         input_.pads[axis];
      if (at < 0 || at >= input_.sizes[axis + 1]) return std::nullopt;
      offset += at * input_.strides[axis + 1];
    }
    return offset;
  }

  /// A tile's points along an axis: the first one's offset, and those that are in the input.
  struct Reach {
    int64_t offset = 0;
    int64_t stride = 0;
    int64_t begin = 0;
    int64_t end = 1;
  };

  Reach reach_along(size_t axis, const Odometer& tile, const TiledAxis& tiled) const {
    if (tiled.size == 1) return {};
    const int64_t corner = tiled.first_output(tile[axis]) - input_.pads[axis - 1];
    const int64_t needed = tiled.outputs_of(tile[axis], result_[axis]) + taps - 1;
    return {corner * input_.strides[axis], tiled.dilation * input_.strides[axis],
            std::max<int64_t>(tiled.places_between(corner, 0), 0),
            std::min(needed, tiled.places_between(corner, input_.sizes[axis]))};
  }

  void find_pixels(const Odometer& tile, int64_t origin, const float** pixels) const {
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

  const Geometry& geometry_;
  const op::Conv& conv_;
  PaddedInput<float> input_;
  Dims result_;
  Dims grid_;
  size_t last_;
  std::vector<float> zeros_;
};

/// One run of a convolution. There must be some tiles.
class WinogradRun {
 public:
  WinogradRun(const Geometry& geometry, const Tiles& tiles, const float* weights,
              const Epilogue& body, const Frame& frame)
      : geometry_(geometry),
        tiles_(tiles),
        weights_(weights),
        point_pitch_(round_up(geometry.columns, simd().panel_width) * geometry.depth),
        body_(body),
        rest_(body.rest(), frame.symbols, frame.buffers),
        finish_(body.finish(frame)),
        frame_(frame) {}

  void run() const {
    const int64_t count = tiles_.count();
    const auto [cut, columns] = cut_into_blocks();
    const Blocking products({geometry_.points, count, geometry_.columns, geometry_.depth});
    const Cut transforms =
        best_cut({.rows = count,
                  .most_rows = count,
                  .row_time = geometry_.transform_time(geometry_.columns) * passing_factor,
                  .item_time = 50e3});
    const bool fits = count <= 2 * most_tiles * thread_count();
    if (fits && products.time() + transforms.time + fork_time < cut.time) {
      in_stages(products, transforms.rows);
    } else {
      in_blocks(cut.rows, columns);
    }
  }

 private:
  static constexpr int64_t most_tiles = 72;
  /// What transforms take when their points do not stay in one core's cache.
  static constexpr double passing_factor = 2.5;

  /// Each block reads all its weights, so large weights want many tiles. With small ones, few tiles
  /// keep the points in cache. Blocks side by side repeat the input's transform.
  std::pair<Cut, int64_t> cut_into_blocks() const {
    const auto cut_for = [&](int64_t columns) {
      const int64_t weights = geometry_.points * geometry_.depth * columns;
      const int64_t most = weights <= cached_floats ? most_tiles / 3 : most_tiles;
      const int64_t share = std::min(most, divide_up(tiles_.count(), thread_count()));
      const bool spills = share * geometry_.points * (geometry_.depth + columns) > cached_floats;
      return best_cut(
          {.pieces = divide_up(geometry_.columns, columns),
           .rows = tiles_.count(),
           .most_rows = most,
           .row_multiple = tiles_.count() > 8 * most ? kernel_rows : 1,
           .row_time = static_cast<double>(weights) +
                       geometry_.transform_time(columns) * (spills ? passing_factor : 1),
           .item_time = static_cast<double>(weights) * fetch_time * 0.75});
    };
    const int64_t panel = simd().panel_width;
    std::pair best = {cut_for(geometry_.columns), geometry_.columns};
    for (int64_t columns = geometry_.columns; columns > panel && thread_count() > 1;) {
      columns = round_up(divide_up(columns, 2), panel);
      if (const Cut cut = cut_for(columns); cut.time < best.first.time) best = {cut, columns};
    }
    return best;
  }

  /// A thread takes a block of tiles from their inputs to their results.
  void in_blocks(int64_t rows, int64_t columns) const {
    const int64_t sides = divide_up(geometry_.columns, columns);
    frame_.for_each(divide_up(tiles_.count(), rows) * sides, [&](int64_t item, Scratch& scratch) {
      BlockPlace block = {.row = item / sides * rows, .column = item % sides * columns};
      block.rows = std::min(rows, tiles_.count() - block.row);
      block.columns = std::min(columns, geometry_.columns - block.column);
      const Planes points(geometry_.points, block.rows, geometry_.depth, scratch);
      const Planes sums(geometry_.points, block.rows, block.columns, scratch);
      auto* const starts = scratch.take<const float*>(block.rows);
      auto* const drowned = scratch.take<Drowned>(block.rows);
      tiles_.transform_inputs(block.row, block.rows, points, drowned);
      multiply_all(points, block, sums, starts);
      finish(block, sums, drowned, scratch);
    });
  }

  /// With few tiles for each thread, blocks would spend their time reading weights. Here the
  /// threads share out the points instead, and meet twice more.
  void in_stages(const Blocking& products, int64_t rows) const {
    const int64_t count = tiles_.count();
    Scratch& shared = *frame_.shared;
    shared.clear();
    const Planes points(geometry_.points, count, geometry_.depth, shared);
    const Planes sums(geometry_.points, count, geometry_.columns, shared);
    auto* const drowned = shared.take<Drowned>(count);
    frame_.for_each(divide_up(count, rows), [&](int64_t item, Scratch& /*scratch*/) {
      const int64_t first = item * rows;
      tiles_.transform_inputs(first, std::min(rows, count - first), points.from(first),
                              drowned + first);
    });
    frame_.for_each(products.count(), [&](int64_t item, Scratch& scratch) {
      const BlockPlace block = products[item];
      Planes own_sums = sums.from(block.row);
      own_sums.data += block.column;
      multiply(points.from(block.row), block, own_sums, scratch.take<const float*>(block.rows),
               round_up(block.columns, simd().panel_width) * geometry_.depth);
    });
    frame_.for_each(divide_up(count, rows), [&](int64_t item, Scratch& scratch) {
      const int64_t first = item * rows;
      finish({.row = first, .rows = std::min(rows, count - first), .columns = geometry_.columns},
             sums.from(first), drowned + first, scratch);
    });
  }

  /// At the point that is the block's problem. The planes start at the block. The weights that
  /// will be needed next lie `ahead` of its own.
  void multiply(const Planes& points, const BlockPlace& block, const Planes& sums,
                const float** starts, int64_t ahead) const {
    for (int64_t tile = 0; tile < block.rows; ++tile)
      starts[tile] = points.row(block.problem, tile);
    const float* const b = weights_ + block.problem * point_pitch_ + block.column * geometry_.depth;
    multiply_block({.a = {.starts = starts, .count = block.rows, .length = geometry_.depth},
                    .b = b,
                    .c = sums.row(block.problem, 0),
                    .c_pitch = sums.row_pitch,
                    .columns = block.columns,
                    .upcoming = b + ahead});
  }

  void multiply_all(const Planes& points, BlockPlace block, const Planes& sums,
                    const float** starts) const {
    for (block.problem = 0; block.problem < geometry_.points; ++block.problem) {
      multiply(points, block, sums, starts, point_pitch_);
    }
  }

  /// From a block's sums to its results, and through the body.
  void finish(const BlockPlace& block, const Planes& sums, const Drowned* drowned,
              Scratch& scratch) const {
    std::optional<Windows> windows;
    const auto mend = [&](int64_t tile, float* results, int64_t row_pitch, int64_t pixel_pitch) {
      for (Outputs left = drowned[tile].zero; left != 0; left &= left - 1) {
        const int64_t i = std::countr_zero(left) / geometry_.form.width;
        const int64_t j = std::countr_zero(left) % geometry_.form.width;
        std::fill_n(results + i * row_pitch + j * pixel_pitch, block.columns, 0.0F);
      }
      if (drowned[tile].again == 0) return;
      if (!windows) windows.emplace(geometry_, block.columns, scratch);
      BlockPlace again = {.column = block.column, .columns = block.columns};
      for (Outputs left = drowned[tile].again; left != 0; left &= left - 1) {
        tiles_.transform_window(block.row + tile, std::countr_zero(left), windows->points,
                                again.rows++);
      }
      std::array<const float*, most_outputs> starts;
      multiply_all(windows->points, again, windows->sums, starts.data());
      windows->write(drowned[tile].again, results, row_pitch, pixel_pitch);
    };
    TileRunner runner(rest_, scratch);
    const auto take = [&](const WindowAxis& rows, float* results) {
      const Finish here = finish_.from(rows.start, block.column);
      if (!here.does_nothing()) {
        simd().finish({.a = {.count = rows.extent},
                       .c = results,
                       .c_pitch = rows.stride,
                       .columns = block.columns,
                       .finish = &here});
      }
      if (!body_.is_all_in_kernel())
        runner.sweep({rows, {block.column, block.columns, 1}}, results);
    };
    tiles_.transform_sums(block.row, block.rows, sums, block.columns, mend, take, scratch);
  }

  const Geometry& geometry_;
  const Tiles& tiles_;
  const float* weights_;
  int64_t point_pitch_;
  const Epilogue& body_;
  BoundProgram rest_;
  Finish finish_;
  const Frame& frame_;
};

class Winograd : public Step {
 public:
  Winograd(StepList& steps, const ConvTask& task, const Body& body, const Geometry& geometry)
      : geometry_(geometry),
        x_(as_float_rows(steps, task.x)),
        conv_(task.conv),
        result_(task.result),
        body_(body, steps.buffers()),
        tactic_(fmt::format("winograd {}x{}", geometry.form.height, geometry.form.width)) {
    const int64_t depth = product(task.w.shape).constant() / geometry.columns;
    const Strided matrix = {task.w.buffer, task.w.offset, {geometry.columns, depth}, {depth, 1}};
    const auto [shape, source] = panels_of(matrix, simd().panel_width);
    weights_ =
        steps.derive(shape, source, fmt::format("{} of {} channels", tactic_, geometry.channels),
                     [this](const float* panels) { return transform_weights(geometry_, panels); });
  }

  void run(const Frame& frame) const override {
    const Tiles tiles(geometry_, x_, conv_, result_, frame);
    if (tiles.count() == 0) return;
    const auto* weights = reinterpret_cast<const float*>(frame.buffers[weights_]);
    WinogradRun(geometry_, tiles, weights, body_, frame).run();
  }

  std::vector<int> buffers() const override { return body_.buffers({x_.buffer, weights_}); }
  std::string_view tactic() const override { return tactic_; }

 private:
  Geometry geometry_;
  Strided x_;
  op::Conv conv_;
  Shape result_;
  Epilogue body_;
  std::string tactic_;
  int weights_ = 0;
};

// Choosing

bool fits(const WinogradForm& form, const ConvTask& task, const Dims& w) {
  const size_t rank = w.size() - 2;
  const size_t transformed = form.height == 1 ? 1 : 2;
  if (task.conv.groups != 1 || rank < transformed || w.back() < widest_vector) return false;
  for (size_t axis = rank - transformed; axis < rank; ++axis) {
    if (w[axis + 1] != taps || task.conv.strides[axis] != 1) return false;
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
  steps.add(std::make_unique<Winograd>(steps, task, body, *best));
  return true;
}

}  // namespace quench::cpu
