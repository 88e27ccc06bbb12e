#include "cuda/codegen/gemm/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "base/dtype.h"
#include "cuda/codegen/gemm/warp.h"
#include "schedule/moments.h"

namespace quench::cuda {
namespace {

/// Long rows with an odd pitch, as the logits of many vocabularies have, are stored in small
/// pieces. Those of one instruction fill their sectors only if each thread has just one piece.
void fit_vector_to_pitch(const Store& store, int element_bytes, GemmSizes& sizes) {
  constexpr int64_t long_row = 256;
  const Expr pitch = stride_of(store.access.offset, row_variable).value_or(0);
  if (stride_of(store.access.offset, column_variable) != Expr(1) || !pitch.is_constant() ||
      pitch.constant() < long_row || element_bytes > 4) {
    return;
  }
  const auto piece = static_cast<int>(std::gcd(pitch.constant() * element_bytes, widest_access));
  constexpr int64_t hiding_bytes = 16 << 10;  // A main loop this long, over `piece`, hides them.
  if (sizes.k_bytes() * std::max(piece, 4) >= hiding_bytes) return;
  sizes.vector_width = std::min(sizes.vector_width, std::max(piece, 4) / element_bytes);
  sizes.has_misaligned_rows |= piece < widest_access;
}

void measure_epilogue(const Gemm& gemm, const TacticRequest& request, GemmSizes& sizes) {
  const Body& body = request.region.body;
  const auto bytes_of = [&](const Access& access) {
    return static_cast<int>(byte_size(request.schedule.buffers[access.buffer].dtype));
  };
  sizes.has_moments = has_moments(body);
  const auto* matmul = std::get_if<MatMulTask>(&request.region.task);
  if (matmul != nullptr && matmul->sums_of_a) sizes.loaded_slots = matmul->sums_of_a->slots;
  sizes.stored_slots = body.row_sums ? body.row_sums->slots : 0;
  sizes.image_rows = body.column_sums ? body.column_sums->image_rows : 0;
  sizes.is_one_image = body.rows == sizes.image_rows;
  int element_bytes = 0;
  for (const Store& store : body.stores) {
    if (store.per_row) continue;
    if (bytes_of(store.access) > 2) sizes.vector_width = 4;
    element_bytes += bytes_of(store.access);
    const auto distance_to = [&](int64_t row, int64_t column) {
      return store.access.offset.hint(std::array{row, column}) - store.access.offset.hint();
    };
    sizes.stores_transposed |= distance_to(1, 0) == 1 && distance_to(0, 1) > 1;
  }
  if (body.stores.size() == 1 && !pairs_columns(body) && !body.sums_buffer() &&
      !request.region.next && (matmul == nullptr || !matmul->packed)) {
    fit_vector_to_pitch(body.stores[0], bytes_of(body.stores[0].access), sizes);
  }
  // Each side of a pair is a vector of its own, of half the width.
  const auto parts_pairs = [](const Store& store) {
    return store.access.offset.hint(std::array<int64_t, 2>{0, 1}) > store.access.offset.hint() + 1;
  };
  if (pairs_columns(body) && !request.region.next &&
      (sizes.vector_width == 4 || std::ranges::any_of(body.stores, parts_pairs))) {
    sizes.vector_width *= 2;
  }
  if (gemm.grouped)
    sizes.vector_width = static_cast<int>(std::gcd(sizes.vector_width, sizes.columns));

  const std::vector<bool> by_row = varies_with(body.code, row_variable);
  const std::vector<bool> by_column = varies_with(body.code, column_variable);
  sizes.pairs_columns = pairs_columns(body);
  const int fold = sizes.pairs_columns ? 2 : 1;
  sizes.epilogue_instructions = 16 + (body.column_sums ? 7
                                      : body.row_sums  ? 4
                                                       : 2) *
                                         sizes.vector_width;
  sizes.fetched_registers = 1;
  for (size_t i = 0; i < body.code.size(); ++i) {
    const Instruction& instruction = body.code[i];
    const int vector_width = by_column[i] ? sizes.vector_width / fold : 1;
    if (instruction.kind == Instruction::Kind::apply) {
      sizes.epilogue_instructions += vector_width * op_cost(instruction.scalar);
    } else if (instruction.kind == Instruction::Kind::load) {
      const bool is_hoisted =
          !by_row[i] &&
          request.schedule.buffers[instruction.access.buffer].kind == Buffer::Kind::constant;
      (is_hoisted ? sizes.constant_registers : sizes.fetched_registers) +=
          static_cast<int>(divide_up(vector_width * bytes_of(instruction.access), 4));
      sizes.epilogue_instructions += is_hoisted ? 0 : 4 + vector_width;
      if (by_row[i] && by_column[i]) element_bytes += bytes_of(instruction.access);
    }
  }
  sizes.epilogue_bytes = element_bytes * sizes.vector_width / fold;
}

/// Each quarter of a multiprocessor has 16384 registers for its warps.
int register_limit(const GemmPlan& plan) {
  const auto warps = static_cast<int>(divide_up(plan.threads() / 32 * plan.blocks_per_sm, 4));
  const int each = 512 / warps / 8 * 8;
  if (!plan.persistent || !plan.persistent->reallocates_registers) return std::min(each, 255);
  const int helpers = plan.persistent->has_prologue ? 2 : 1;
  const int kept = plan.producer_registers() + (helpers - 1) * prologue_registers;
  return (each * warps - kept) / (warps - helpers) / 8 * 8;
}

int cp_async_registers(const GemmOperand& operand, int rows, int guarded_axes,
                       int consumer_threads) {
  const auto passes = static_cast<int>(divide_up(rows, consumer_threads / 8));
  const int pieces = 16 / operand.piece_bytes;
  return (passes + pieces) * (2 + guarded_axes) + (operand.piece_bytes < 4 ? 16 : 0);
}

/// All but the accumulators.
int loop_registers(const Gemm& gemm, const GemmPlan& plan) {
  constexpr int bookkeeping = 26;  // What ptxas keeps from wgmma.
  if (plan.mma == MmaKind::warp) return warp_loop_registers(gemm, plan);
  if (plan.patch) return bookkeeping;
  if (plan.mma == MmaKind::gemv) {
    return bookkeeping + 4 * plan.stages * (plan.tile_rows + plan.tile_columns);
  }
  const auto guarded = std::ranges::count_if(
      gemm.row_axes, [](const RowAxis& axis) { return axis.window > 1 || axis.pad != Expr(0); });
  const int fragments = plan.mma == MmaKind::warpgroup ? 0 : plan.tile_rows / 4 + 8;
  const int held = plan.through_registers
                       ? 32 * (plan.tile_rows + plan.tile_columns) / plan.consumer_threads
                       : 0;
  return bookkeeping + fragments + held +
         cp_async_registers(gemm.a, plan.tile_rows, static_cast<int>(guarded),
                            plan.consumer_threads) +
         cp_async_registers(gemm.b, plan.tile_columns, 0, plan.consumer_threads);
}

/// Divides K evenly into the fewest parts whose sums wgmma keeps well enough. See gemm_wgmma.cuh.
int promotion_steps(const Gemm& gemm, const GemmPlan& plan, int64_t k_steps) {
  constexpr int64_t most_terms = 2048;
  if (gemm.math != Math::e4m3 || plan.mma != MmaKind::warpgroup) return 0;
  const int64_t parts = divide_up(k_steps * plan.row_bytes, most_terms);
  return parts > 1 ? static_cast<int>(divide_up(k_steps, parts)) : 0;
}

void lay_out_stages(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan,
                    GemmLayout& layout) {
  int64_t a_rows = plan.tile_rows;
  if (plan.patch) {
    a_rows = 1;
    for (size_t axis = 0; axis < gemm.row_axes.size(); ++axis) {
      const int64_t extent = plan.patch->extents[axis];
      a_rows *= plan.has_halo() ? gemm.row_axes[axis].span(extent) : extent;
    }
  }
  layout.a_box_bytes = static_cast<int>(a_rows * plan.row_bytes);
  layout.b_box_bytes = plan.tile_columns * plan.row_bytes;
  // The swizzle repeats every 8 rows, and TMA starts it anew in each stage.
  layout.a_stage_bytes = static_cast<int>(divide_up(std::max<int64_t>(a_rows, plan.tile_rows), 8) *
                                          8 * plan.row_bytes);
  layout.b_stage_bytes = layout.b_box_bytes;
  if (plan.persistent) {
    layout.a_stages = plan.persistent->a_stages;
    layout.barrier_offset =
        layout.a_stages * layout.a_stage_bytes + plan.stages * layout.b_stage_bytes;
    const int a_rings = plan.persistent->has_prologue ? 2 : 1;
    layout.shared_bytes =
        layout.barrier_offset + 32 + 16 * (a_rings * layout.a_stages + plan.stages);
    return;
  }
  // A tile of A is loaded with the first step that it serves, `stages` steps ahead at most.
  layout.a_stages = plan.stages;
  if (plan.has_halo()) {
    layout.a_stages = static_cast<int>(std::min(layout.block_k_steps / layout.a_reuse,
                                                divide_up(plan.stages - 1, layout.a_reuse) + 1));
  }
  // A warp's fragments must fall into different banks. The moments follow the last column.
  const int used = plan.tile_columns + (sizes.has_moments ? 2 : 0);
  const int skew = plan.swapped ? 4 : 8;
  layout.accumulator_pitch = static_cast<int>(divide_up(used - skew, 16)) * 16 + skew;
  const auto slice_rows = static_cast<int>(divide_up(plan.tile_rows, plan.split_k));
  const int slice_bytes = slice_rows * layout.accumulator_pitch * 4;
  layout.received_offset = plan.split_k * slice_bytes;
  layout.barrier_offset =
      std::max(layout.a_stages * layout.a_stage_bytes + plan.stages * layout.b_stage_bytes,
               layout.received_offset + (plan.split_k - 1) * slice_bytes);
  layout.shared_bytes = layout.barrier_offset + 16 + (plan.patch ? 16 * plan.stages : 0);
}

}  // namespace

GemmSizes sizes_of(const Gemm& gemm, const TacticRequest& request) {
  GemmSizes sizes{.batches = typical(request, gemm.batches()),
                  .columns = typical(request, gemm.columns),
                  .channel_bytes = typical(request, gemm.channels) * gemm.element_bytes(),
                  .window = gemm.window_size()};
  for (const RowAxis& axis : gemm.row_axes) {
    sizes.row_dims.push_back(typical(request, axis.size));
    sizes.rows *= sizes.row_dims.back();
  }
  sizes.has_unbounded_rows = request.region.wide_indices && !gemm.rows().is_constant() &&
                             (gemm.rows() * gemm.columns).range().max > INT32_MAX;
  measure_epilogue(gemm, request, sizes);
  if (const std::optional<Prologue>& prologue = request.region.prologue) {
    sizes.prologue_instructions = 30;
    for (const Instruction& step : prologue->body.code) {
      if (step.kind == Instruction::Kind::apply)
        sizes.prologue_instructions += 8 * op_cost(step.scalar);
    }
  }
  return sizes;
}

GemmLayout layout_of(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan) {
  GemmLayout layout;
  if (plan.patch) {
    for (size_t axis = 0; axis < sizes.row_dims.size(); ++axis) {
      layout.row_tiles *= divide_up(sizes.row_dims[axis], plan.patch->extents[axis]);
    }
    layout.k_steps = plan.uses_tma() ? divide_up(sizes.channel_bytes, plan.row_bytes) * sizes.window
                                     : divide_up(sizes.k_bytes(), plan.row_bytes);
    layout.a_reuse = plan.has_halo() ? static_cast<int>(sizes.window) : 1;
  } else {
    layout.row_tiles = divide_up(sizes.rows, plan.tile_rows);
    layout.k_steps = divide_up(sizes.k_bytes(), plan.row_bytes);
  }
  layout.tiles = sizes.batches * divide_up(layout.row_tiles, plan.cluster_rows()) *
                 divide_up(sizes.columns, int64_t{plan.tile_columns} * plan.cluster_columns()) *
                 plan.cluster_rows() * plan.cluster_columns();
  layout.block_k_steps = divide_up(layout.k_steps / layout.a_reuse, plan.split_k) * layout.a_reuse;
  layout.accumulator_registers = plan.tile_rows * plan.tile_columns;
  if (plan.mma == MmaKind::gemv) {
    layout.shared_bytes =
        plan.consumer_threads / 32 * (layout.accumulator_registers + 2 * plan.tile_rows) * 4;
  } else {
    layout.accumulator_registers /= plan.consumer_threads;
    lay_out_stages(gemm, sizes, plan, layout);
    if (plan.mma == MmaKind::warp && !plan.uses_tma()) lay_out_for_warps(gemm, sizes, plan, layout);
  }
  layout.consumer_registers = register_limit(plan);
  layout.spare_registers =
      layout.consumer_registers - layout.accumulator_registers - loop_registers(gemm, plan);
  layout.promotion_steps = promotion_steps(gemm, plan, layout.block_k_steps);
  if (layout.promotion_steps > 0) layout.spare_registers -= layout.accumulator_registers / 2;
  if (plan.persistent) layout.spare_registers -= plan.persistent->reserved_registers;
  const int sums =
      2 * static_cast<int>(divide_up(4 * int64_t{plan.tile_rows}, plan.consumer_threads));
  if (sizes.has_moments && sizes.loaded_slots == 0) layout.spare_registers -= sums + 8;
  if (sizes.loaded_slots > 0) {
    // A persistent kernel holds the slots in what the epilogue's arithmetic uses later.
    const int held = sums * (sizes.loaded_slots <= 16 ? sizes.loaded_slots / 4 : 1);
    layout.spare_registers -= std::max(held - (plan.persistent ? 20 : 0), sums);
  }
  if (sizes.stored_slots > 0 && plan.persistent) layout.spare_registers -= sums;
  if (sizes.image_rows > 0) layout.spare_registers -= 2 * sizes.vector_width;
  return layout;
}

int vector_width_of(const GemmSizes& sizes, const GemmPlan& plan) {
  if (plan.mma == MmaKind::gemv) return sizes.pairs_columns ? 2 : 1;
  // Four threads share each run of columns.
  const int64_t columns = std::gcd(sizes.columns, plan.tile_columns);
  return plan.persistent ? static_cast<int>(std::gcd(sizes.vector_width, columns / 4))
                         : std::min(sizes.vector_width, 8);
}

std::string to_string(const GemmPlan& plan) {
  constexpr std::array names = {"gemv", "fma", "mma", "wgmma"};
  std::string name =
      plan.persistent && plan.persistent->has_prologue ? "chain prologue, then " : "";
  name += fmt::format("{} {}x{}", names.at(static_cast<size_t>(plan.mma)), plan.tile_rows,
                      plan.tile_columns);
  if (plan.swapped) name += " swapped";
  if (plan.mma == MmaKind::warp) name += describe_warps(plan);
  if (plan.uses_tma()) {
    name += fmt::format(" {}={}x{}B", plan.has_halo() ? "halo" : "tma",
                        fmt::join(plan.patch->extents, "x"), plan.row_bytes);
  }
  name += fmt::format(" warps={} stages={} residents={}", plan.consumer_threads / 32, plan.stages,
                      plan.blocks_per_sm);
  if (const auto& persistent = plan.persistent) {
    name += fmt::format(" {}={}x{}", persistent->stationary_weights ? "kept" : "streamed",
                        persistent->consumer_groups, persistent->a_stages);
  }
  if (plan.multicast() != Multicast::none) {
    name += plan.multicast() == Multicast::a ? " multicast=A" : " multicast=B";
  }
  if (plan.split_k > 1) name += fmt::format(" splits={}", plan.split_k);
  return name;
}

}  // namespace quench::cuda
