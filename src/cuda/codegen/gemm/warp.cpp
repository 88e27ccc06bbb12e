#include "cuda/codegen/gemm/warp.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "cuda/codegen/gemm/tma.h"

namespace quench::cuda {
namespace {

/// Of a patch with its halo.
Dims spans_of(const Gemm& gemm, const Dims& extents) {
  Dims spans;
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    spans.push_back(gemm.row_axes[axis].span(extents[axis]));
  }
  return spans;
}

/// An odd number of chunks, so that eight pixels in a row lie in different banks.
int64_t pixel_pitch_of(const GemmSizes& sizes) { return sizes.channel_bytes / 32 * 32 + 16; }

/// Visits the patches of up to `room` rows that vary in their first `axes`, but for those that
/// need no fewer tiles than a smaller one.
void for_each_patch(const Dims& row_dims, Dims& extents, size_t axes, int64_t room,
                    const std::function<void()>& visit) {
  const int64_t size = row_dims[axes - 1];
  if (axes == 1) {
    extents[0] = divide_up(size, divide_up(size, room));
    return visit();
  }
  for (int64_t extent = std::min(room, size + 7); extent > 0; --extent) {
    const bool is_whole_lines = axes == row_dims.size() && extent % 8 == 0;
    if (!is_whole_lines && extent != divide_up(size, divide_up(size, extent))) continue;
    extents[axes - 1] = extent;
    for_each_patch(row_dims, extents, axes - 1, room / extent, visit);
  }
}

/// Over (batch, row tile, pixel of the patch).
Access patch_pixel_of(const Gemm& gemm, const Patch& patch) {
  const Shape counts = patch_counts(gemm, patch);
  const Shape spans = to_shape(spans_of(gemm, patch.extents));
  const Index batch = unflatten(Expr::variable(0, gemm.batches()), gemm.batch_shape());
  const Index tile = unflatten(Expr::variable(1, product(counts)), counts);
  const Index pixel = unflatten(Expr::variable(2, product(spans)), spans);
  Access access = {gemm.a.buffer, gemm.a.offset};
  for (size_t i = 0; i < batch.size(); ++i) {
    access.offset = access.offset + batch[i] * gemm.batch_axes[i].a_pitch;
  }
  for (size_t i = 0; i < tile.size(); ++i) {
    const RowAxis& axis = gemm.row_axes[i];
    const Expr at = tile[i] * (patch.extents[i] * axis.stride) - axis.pad + pixel[i];
    access.offset = access.offset + at * axis.pitch;
    add_condition(access.guard, at);
    add_condition(access.guard, axis.input_size - 1 - at);
  }
  return access;
}

void add_resident_patch(KernelWriter& writer, const Gemm& gemm, const GemmSizes& sizes,
                        const GemmPlan& plan, const Patch& patch) {
  const Dims spans = spans_of(gemm, patch.extents);
  const int64_t pitch = pixel_pitch_of(sizes);
  const int64_t pixel_chunks = sizes.channel_bytes / 16;
  writer.add_constant("patch_pixels", element_count(spans));
  writer.add_constant("pixel_pitch", pitch);
  writer.add_constant("pixel_chunks", pixel_chunks);
  writer.add_constant("k_chunks", sizes.k_bytes() / 16);
  writer.add_constant("zeros_offset", element_count(spans) * pitch);
  writer.add_address("patch_pixel", patch_pixel_of(gemm, patch), 3);

  const auto add_offset = [&](std::string_view name, Index index, int64_t RowAxis::*step,
                              const Expr& more) {
    for (size_t i = 0; i < index.size(); ++i) index[i] = index[i] * (gemm.row_axes[i].*step);
    writer.add_member(fmt::format("static QUENCH_INLINE int {}(int i0) {{ return {}; }}", name,
                                  writer.text_of(flatten(index, to_shape(spans)) * pitch + more)));
  };
  // Rows past the patch repeat its last one.
  const Expr row = min(Expr::variable(0, plan.tile_rows), element_count(patch.extents) - 1);
  add_offset("offset_of_row", unflatten(row, to_shape(patch.extents)), &RowAxis::stride, 0);
  const Expr chunk = Expr::variable(0, pixel_chunks * sizes.window);
  add_offset("offset_of_chunk", unflatten(floor_div(chunk, pixel_chunks), gemm.window_shape()),
             &RowAxis::dilation, mod(chunk, pixel_chunks) * 16);
}

int address_registers(const GemmOperand& operand, int passes, int guarded_axes) {
  return (passes + 16 / operand.piece_bytes) * (1 + guarded_axes) +
         (operand.piece_bytes < 4 ? 16 : 0);
}

}  // namespace

double conflicts_in(const Gemm& gemm, const Dims& extents) {
  const RowAxis& line = gemm.row_axes.back();
  if (line.stride % 2 == 0) return 2;
  return extents.back() % 8 == 0 || line.window == 1 ? 1
                                                     : 1 + std::min(1.0, 7 / real(extents.back()));
}

std::optional<Patch> resident_patch(const Gemm& gemm, const GemmSizes& sizes, int tile_rows) {
  if (sizes.window == 1 || gemm.a.piece_bytes < 16 || !gemm.channels.is_constant() ||
      gemm.channels.constant() == 0) {
    return std::nullopt;
  }
  std::optional<Patch> best;
  double least_work = 0;
  Dims extents(sizes.row_dims.size(), 1);
  for_each_patch(sizes.row_dims, extents, extents.size(), tile_rows, [&] {
    double tiles = 1;
    double loaded = 1;
    for (size_t axis = 0; axis < extents.size(); ++axis) {
      tiles *= real(divide_up(sizes.row_dims[axis], extents[axis]));
      loaded *= real(gemm.row_axes[axis].span(extents[axis]));
    }
    const double read = real(sizes.window * tile_rows);
    const double work = tiles * (loaded + read * (2 + conflicts_in(gemm, extents)) / 3);
    if (loaded > 0.7 * read || (best && work >= least_work)) return;
    best = Patch{.extents = extents, .is_resident = true};
    least_work = work;
  });
  return best;
}

int warp_loop_registers(const Gemm& gemm, const GemmPlan& plan) {
  constexpr int bookkeeping = 20;
  // Each team has a whole tile. Under pressure ptxas reads the second set of fragments later.
  const int count = bookkeeping + (plan.warp_rows + plan.warp_columns) * 3 / 8 +
                    plan.warp_rows * plan.warp_columns / 32 * (plan.teams() - 1) / plan.teams();
  if (plan.uses_tma()) return count;
  const auto guarded = std::ranges::count_if(
      gemm.row_axes, [](const RowAxis& axis) { return axis.window > 1 || axis.pad != Expr(0); });
  const int passes = gemm.row_axes.size() == 1 && guarded == 0
                         ? 1
                         : static_cast<int>(divide_up(plan.tile_rows, plan.threads() / 8));
  const bool streams_rows = !plan.patch && !plan.chained_offset;
  const int streamed = (streams_rows ? plan.tile_rows : 0) + plan.tile_columns;
  return count + (plan.through_registers ? streamed * plan.row_bytes / 4 / plan.threads() : 0) +
         (streams_rows ? address_registers(gemm.a, passes, static_cast<int>(guarded))
                       : plan.warp_rows / 16 + 4) +
         address_registers(gemm.b, 1, 0);
}

void lay_out_for_warps(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan,
                       GemmLayout& layout) {
  if (plan.patch) {
    // Then comes a chunk of zeros. A patch that is too large for any GPU need not be exact.
    double bytes = real(pixel_pitch_of(sizes));
    for (const int64_t span : spans_of(gemm, plan.patch->extents)) bytes *= real(span);
    layout.a_box_bytes = static_cast<int>(std::min(bytes, 1e8));
    layout.a_stage_bytes = layout.a_box_bytes / 128 * 128 + 128;
    layout.a_stages = 1;
  }
  if (plan.chained_offset) layout.a_stages = layout.a_box_bytes = 0;
  const int teams_bytes = plan.teams() * plan.tile_rows * plan.tile_columns * 4;
  layout.received_offset = plan.tile_rows * layout.accumulator_pitch * 4;
  layout.shared_bytes = layout.barrier_offset =
      std::max(layout.a_stages * layout.a_stage_bytes + plan.stages * layout.b_stage_bytes,
               layout.received_offset + (plan.teams() > 1 ? teams_bytes : 0));
}

std::string describe_warps(const GemmPlan& plan) {
  std::string text = fmt::format(" warp={}x{}", plan.warp_rows, plan.warp_columns);
  if (plan.patch && plan.patch->is_resident) {
    text += fmt::format(" halo={}", fmt::join(plan.patch->extents, "x"));
  }
  if (plan.teams() > 1) text += fmt::format(" teams={}", plan.teams());
  return text;
}

void add_warp_members(KernelWriter& writer, const Gemm& gemm, const GemmSizes& sizes,
                      const GemmPlan& plan) {
  writer.add_constant("warp_rows", plan.warp_rows);
  writer.add_constant("warp_columns", plan.warp_columns);
  writer.add_constant("teams", plan.teams());
  writer.add_constant("rounds_operands", gemm.math == Math::tf32 && !plan.uses_tma() ? 1 : 0);
  if (plan.uses_tma()) return;
  const GemmLayout layout = layout_of(gemm, sizes, plan);
  writer.add_constant("b_offset", int64_t{layout.a_stages} * layout.a_stage_bytes);
  writer.add_constant("scratch_splits", plan.split_k);
  writer.add_member(fmt::format("static constexpr RowSource row_source = RowSource::{};",
                                plan.chained_offset ? "chained"
                                : plan.patch        ? "resident"
                                                    : "streamed"));
  if (plan.chained_offset) writer.add_constant("chained_offset", *plan.chained_offset);
  if (plan.patch) add_resident_patch(writer, gemm, sizes, plan, *plan.patch);
}

void add_sum_of_splits(KernelTactic& tactic, KernelWriter& writer, const Gemm& gemm,
                       const GemmSizes& sizes, const GemmPlan& plan) {
  constexpr int threads = 128;
  const Expr tiles = tactic.kernels.front().grid[0];
  tactic.kernels.front().grid[1] = plan.split_k;
  const int tile_bytes = plan.tile_rows * layout_of(gemm, sizes, plan).accumulator_pitch * 4;
  tactic.scratch_bytes = tiles * (int64_t{plan.split_k} * tile_bytes);
  Kernel& sum = tactic.kernels.emplace_back(writer.finish("finish_splits(problem);", threads));
  const int vectors = plan.tile_rows * plan.tile_columns / vector_width_of(sizes, plan);
  sum.grid = {tiles, divide_up(vectors, threads), 1};
}

}  // namespace quench::cuda
