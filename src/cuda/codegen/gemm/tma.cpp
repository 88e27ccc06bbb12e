#include "cuda/codegen/gemm/tma.h"

#include <algorithm>
#include <functional>

namespace quench::cuda {
namespace {

// TMA's limits.
constexpr size_t most_tma_axes = 5;
constexpr int64_t longest_box = 256;
constexpr int64_t longest_step = 8;
constexpr int64_t longest_axis = (int64_t{1} << 31) - longest_box;

bool is_fixed_pitch(const Expr& pitch) { return pitch.is_constant() && pitch.constant() > 0; }

bool fits_tensor_map(const Gemm& gemm, const GemmOperand& operand, Expr BatchAxis::*pitch,
                     size_t other_axes) {
  size_t axes = other_axes;
  for (const BatchAxis& axis : gemm.batch_axes) {
    if (axis.*pitch == Expr(0)) continue;
    if (!is_fixed_pitch(axis.*pitch)) return false;
    ++axes;
  }
  return axes <= most_tma_axes && operand.piece_bytes == 16 && operand.offset.is_constant() &&
         (operand.is_constant() || operand.kind == Buffer::Kind::temporary);
}

/// The padding is whatever lies outside the map, so an axis that has any must have its true size.
bool fits_tensor_map(const RowAxis& axis) {
  return is_fixed_pitch(axis.pitch) && axis.stride <= longest_step &&
         axis.input_size.range().max <= longest_axis &&
         (!axis.reads_padding() ||
          (axis.input_size.is_constant() && axis.input_size.constant() > 0));
}

/// The extents of the rows that one wgmma takes from a patch with a halo.
Dims slab_extents(size_t rank, int group_axis, int slab_rows) {
  Dims extents(rank, 1);
  extents.back() = 8;
  extents[group_axis] *= slab_rows / 8;
  return extents;
}

int64_t tiles_of(const GemmSizes& sizes, const Dims& extents) {
  int64_t tiles = 1;
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    tiles *= divide_up(sizes.row_dims[axis], extents[axis]);
  }
  return tiles;
}

/// Visits `extents` with every way to multiply its first `axes` by factors of `count`.
void for_each_arrangement(Dims extents, size_t axes, int count,
                          const std::function<void(const Dims&)>& visit) {
  const int64_t extent = extents[axes - 1];
  for (int factor = count; factor >= (axes == 1 ? count : 1); --factor) {
    if (count % factor != 0) continue;
    extents[axes - 1] = extent * factor;
    if (axes == 1) {
      visit(extents);
    } else {
      for_each_arrangement(extents, axes - 1, count / factor, visit);
    }
  }
}

/// Chooses the first `axes` of the extents, whose product may be `room`. Ties go to long lines.
Dims fill_patch(const Gemm& gemm, const GemmSizes& sizes, Dims extents, size_t axes, int64_t room) {
  const int64_t size = sizes.row_dims[axes - 1];
  const int64_t longest = std::min(room, longest_box / gemm.row_axes[axes - 1].stride);
  if (axes == 1) {
    // The sizes may grow, so the outermost axis takes all the room that is left.
    extents[0] = gemm.row_axes[0].size.is_constant() ? std::min(longest, size) : longest;
    return extents;
  }
  Dims best;
  for (int64_t extent = std::min(longest, size); extent > 0; --extent) {
    if (extent != divide_up(size, divide_up(size, extent))) continue;
    extents[axes - 1] = extent;
    const Dims filled = fill_patch(gemm, sizes, extents, axes - 1, room / extent);
    if (best.empty() || tiles_of(sizes, filled) < tiles_of(sizes, best)) best = filled;
  }
  return best;
}

/// A map with its first axis. Steps run over the window, and then on to the next channels.
TmaOperand along_channels(const Gemm& gemm, const GemmPlan& plan, const GemmOperand& operand,
                          const Expr& step) {
  const int box = plan.row_bytes / gemm.element_bytes();
  return {{operand.buffer, operand.offset.constant(), gemm.math, {{gemm.channels, 1, box}}},
          {floor_div(step, gemm.window_size()) * box}};
}

void add_axis(TmaOperand& operand, const TensorMap::Axis& axis, const Expr& coordinate) {
  operand.map.axes.push_back(axis);
  operand.corner.push_back(coordinate);
}

void add_batch_axes(TmaOperand& operand, const Gemm& gemm, Expr BatchAxis::*pitch,
                    const Expr& batch) {
  const Index index = unflatten(batch, gemm.batch_shape());
  for (size_t i = index.size(); i-- > 0;) {
    const BatchAxis& axis = gemm.batch_axes[i];
    if (axis.*pitch != Expr(0)) add_axis(operand, {axis.size, (axis.*pitch).constant()}, index[i]);
  }
}

}  // namespace

bool fits_tensor_maps(const Gemm& gemm) {
  return gemm.channels.is_constant() && gemm.channels.constant() > 0 &&
         is_fixed_pitch(gemm.column_pitch) &&
         std::ranges::all_of(gemm.row_axes,
                             [](const RowAxis& axis) { return fits_tensor_map(axis); }) &&
         fits_tensor_map(gemm, gemm.a, &BatchAxis::a_pitch, 1 + gemm.row_axes.size()) &&
         fits_tensor_map(gemm, gemm.b, &BatchAxis::b_pitch, gemm.window_size() > 1 ? 3 : 2);
}

Patch plain_patch(const Gemm& gemm, const GemmSizes& sizes, int tile_rows) {
  const size_t rank = sizes.row_dims.size();
  return {fill_patch(gemm, sizes, Dims(rank, 1), rank, tile_rows), std::nullopt};
}

std::optional<Patch> halo_patch(const Gemm& gemm, const GemmSizes& sizes, int slab_rows,
                                int slabs) {
  const auto is_strided = [](const RowAxis& axis) { return axis.stride > 1; };
  if (sizes.window == 1 || std::ranges::any_of(gemm.row_axes, is_strided)) return std::nullopt;
  const size_t rank = sizes.row_dims.size();
  std::optional<Patch> best;
  int64_t least_work = 0;
  for (int group_axis = 0; group_axis < rank; ++group_axis) {
    const Dims slab = slab_extents(rank, group_axis, slab_rows);
    for_each_arrangement(slab, rank, slabs, [&](const Dims& extents) {
      int64_t loaded = 1;
      for (size_t axis = 0; axis < rank; ++axis) {
        const int64_t span = gemm.row_axes[axis].span(extents[axis]);
        if (span > longest_box) return;
        loaded *= span;
      }
      const int64_t work = tiles_of(sizes, extents) * (loaded + sizes.window * slab_rows * slabs);
      if (best && work >= least_work) return;
      best = Patch{extents, group_axis};
      least_work = work;
    });
  }
  return best;
}

Index index_in_patch(const GemmPlan& plan, const Expr& row) {
  const Patch& patch = plan.patch.value();
  if (!patch.group_axis) return unflatten(row, to_shape(patch.extents));
  const Dims slab = slab_extents(patch.extents.size(), *patch.group_axis, plan.slab_rows());
  Shape slabs;
  for (size_t axis = 0; axis < slab.size(); ++axis) {
    slabs.emplace_back(patch.extents[axis] / slab[axis]);
  }
  Index index = unflatten(floor_div(row, plan.slab_rows()), slabs);
  const Index within = unflatten(mod(row, plan.slab_rows()), to_shape(slab));
  for (size_t axis = 0; axis < slab.size(); ++axis) {
    index[axis] = index[axis] * slab[axis] + within[axis];
  }
  return index;
}

Shape patch_counts(const Gemm& gemm, const Patch& patch) {
  Shape counts;
  for (size_t axis = 0; axis < patch.extents.size(); ++axis) {
    counts.push_back(ceil_div(gemm.row_axes[axis].size, patch.extents[axis]));
  }
  return counts;
}

TmaOperand tma_operand_a(const Gemm& gemm, const GemmPlan& plan, const Expr& batch,
                         const Expr& row_tile, const Expr& step) {
  const Patch& patch = plan.patch.value();
  const Index tile = unflatten(row_tile, patch_counts(gemm, patch));
  const Index position =
      unflatten(plan.has_halo() ? 0 : mod(step, gemm.window_size()), gemm.window_shape());
  TmaOperand operand = along_channels(gemm, plan, gemm.a, step);
  for (size_t i = tile.size(); i-- > 0;) {
    const RowAxis& axis = gemm.row_axes[i];
    const int64_t extent = patch.extents[i];
    const int64_t box = plan.has_halo() ? axis.span(extent) : extent * axis.stride;
    add_axis(operand,
             {axis.input_size, axis.pitch.constant(), static_cast<int>(box),
              static_cast<int>(axis.stride)},
             tile[i] * extent * axis.stride - axis.pad + position[i] * axis.dilation);
  }
  add_batch_axes(operand, gemm, &BatchAxis::a_pitch, batch);
  return operand;
}

TmaOperand tma_operand_b(const Gemm& gemm, const GemmPlan& plan, const Expr& batch,
                         const Expr& first_column, const Expr& step) {
  TmaOperand operand = along_channels(gemm, plan, gemm.b, step);
  if (const int64_t window = gemm.window_size(); window > 1) {
    add_axis(operand, {window, gemm.channels.constant()}, mod(step, window));
  }
  add_axis(operand, {gemm.columns, gemm.column_pitch.constant(), plan.tile_columns}, first_column);
  add_batch_axes(operand, gemm, &BatchAxis::b_pitch, batch);
  return operand;
}

TmaOperand tma_operand_permuted_b(const Gemm& gemm, const GemmPlan& plan, int vector_width,
                                  const Expr& first_column, const Expr& step) {
  // A tensor map has no axis left for the window. So a box may run on into the next position's
  // weights, which are multiplied by zeros in A.
  TmaOperand operand = along_channels(gemm, plan, gemm.b, step);
  operand.map.axes[0].size = gemm.k_size();
  operand.corner[0] = operand.corner[0] + mod(step, gemm.window_size()) * gemm.channels;
  // Of every eight columns, wgmma gives a pair to each of four threads.
  const int64_t pitch = gemm.column_pitch.constant();
  const int run = 4 * vector_width;
  add_axis(operand, {2, pitch, 2}, 0);
  add_axis(operand, {4, vector_width * pitch, 4}, 0);
  add_axis(operand, {vector_width / 2, 2 * pitch, vector_width / 2}, 0);
  add_axis(operand, {floor_div(gemm.columns, run), run * pitch, plan.tile_columns / run},
           floor_div(first_column, run));
  return operand;
}

Expr offset_in_stage(const Gemm& gemm, const GemmPlan& plan, const Expr& row,
                     const Expr& position) {
  if (!plan.has_halo()) return row * plan.row_bytes;
  Index index = index_in_patch(plan, row);
  const Index shift = unflatten(position, gemm.window_shape());
  Shape spans;
  for (size_t i = 0; i < index.size(); ++i) {
    index[i] = index[i] + shift[i] * gemm.row_axes[i].dilation;
    spans.emplace_back(gemm.row_axes[i].span(plan.patch.value().extents[i]));
  }
  return flatten(index, spans) * plan.row_bytes;
}

}  // namespace quench::cuda
