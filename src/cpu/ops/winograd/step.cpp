#include "cpu/ops/winograd/step.h"

#include <bit>

#include "cpu/ops/winograd/tiles.h"
#include "cpu/ops/winograd/weights.h"

namespace quench::cpu::winograd {
namespace {

constexpr int64_t most_outputs = 16;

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

}  // namespace

std::unique_ptr<Step> make_step(StepList& steps, const ConvTask& task, const Body& body,
                                const Geometry& geometry) {
  return std::make_unique<Winograd>(steps, task, body, geometry);
}

}  // namespace quench::cpu::winograd
