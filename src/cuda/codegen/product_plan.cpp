#include "cuda/codegen/product_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/dtype.h"
#include "schedule/moments.h"

namespace quench::cuda {
namespace {

using Core = ProductPlan::Core;

void measure_epilogue(const Product& product, const TacticRequest& request, ProductSizes& sizes) {
  const Body& body = request.region.body;
  const auto bytes_of = [&](const Access& access) {
    return static_cast<int>(byte_size(request.schedule.buffers[access.buffer].dtype));
  };
  sizes.has_moments = has_moments(body);
  int element_bytes = 0;
  for (const Store& store : body.stores) {
    if (bytes_of(store.access) > 2) sizes.lanes = 4;
    element_bytes += bytes_of(store.access);
  }
  if (product.grouped) sizes.lanes = static_cast<int>(std::gcd(sizes.lanes, sizes.columns));

  const std::vector<bool> by_row = varies_with(body.code, row_variable);
  const std::vector<bool> by_column = varies_with(body.code, column_variable);
  sizes.epilogue_instructions = 16 + 2 * sizes.lanes;
  sizes.fetched_registers = 1;
  for (size_t i = 0; i < body.code.size(); ++i) {
    const Instruction& instruction = body.code[i];
    const int lanes = by_column[i] ? sizes.lanes : 1;
    if (instruction.kind == Instruction::Kind::apply) {
      sizes.epilogue_instructions += lanes * op_cost(instruction.scalar);
    } else if (instruction.kind == Instruction::Kind::load) {
      const bool is_hoisted =
          !by_row[i] &&
          request.schedule.buffers[instruction.access.buffer].kind == Buffer::Kind::constant;
      (is_hoisted ? sizes.constant_registers : sizes.fetched_registers) +=
          static_cast<int>(divide_up(lanes * bytes_of(instruction.access), 4));
      sizes.epilogue_instructions += is_hoisted ? 0 : 4 + lanes;
      if (by_row[i] && by_column[i]) element_bytes += bytes_of(instruction.access);
    }
  }
  sizes.epilogue_bytes = element_bytes * sizes.lanes;
}

/// Each quarter of a multiprocessor has 16384 registers for its warps.
int register_limit(const ProductPlan& plan) {
  const auto warps = static_cast<int>(divide_up(plan.threads() / 32 * plan.residents, 4));
  const int each = 512 / warps / 8 * 8;
  if (!plan.streaming || !plan.streaming->lends_registers) return std::min(each, 255);
  return (each * warps - copier_registers) / (warps - 1) / 8 * 8;
}

int gather_registers(const ProductOperand& operand, int rows, int guarded_axes, int workers) {
  const auto passes = static_cast<int>(divide_up(rows, workers / 8));
  const int pieces = 16 / operand.piece_bytes;
  return (passes + pieces) * (2 + guarded_axes) + (operand.piece_bytes < 4 ? 16 : 0);
}

/// All but the sums.
int loop_registers(const Product& product, const ProductPlan& plan) {
  constexpr int bookkeeping = 26;  // What ptxas keeps from wgmma.
  if (plan.patch) return bookkeeping;
  if (plan.core == Core::thin) {
    return bookkeeping + 4 * plan.stages * (plan.tile_rows + plan.tile_columns);
  }
  const auto guarded = std::ranges::count_if(
      product.row_axes, [](const RowAxis& axis) { return axis.window > 1 || axis.pad != Expr(0); });
  const int fragments = plan.core == Core::warpgroup ? 0
                        : plan.core == Core::warp    ? warp_tile(plan).first / 2 + 8
                                                     : plan.tile_rows / 4 + 8;
  return bookkeeping + fragments +
         gather_registers(product.a, plan.tile_rows, static_cast<int>(guarded), plan.workers) +
         gather_registers(product.b, plan.tile_columns, 0, plan.workers);
}

void lay_out_stages(const Product& product, const ProductSizes& sizes, const ProductPlan& plan,
                    ProductLayout& layout) {
  int64_t a_rows = plan.tile_rows;
  if (plan.patch) {
    a_rows = 1;
    for (size_t axis = 0; axis < product.row_axes.size(); ++axis) {
      const int64_t extent = plan.patch->extents[axis];
      a_rows *= plan.has_halo() ? product.row_axes[axis].span(extent) : extent;
    }
  }
  layout.a_box_bytes = static_cast<int>(a_rows * plan.row_bytes);
  layout.b_box_bytes = plan.tile_columns * plan.row_bytes;
  // The swizzle repeats every 8 rows, and the copy engine starts each stage afresh.
  layout.a_stage_bytes = static_cast<int>(divide_up(std::max<int64_t>(a_rows, plan.tile_rows), 8) *
                                          8 * plan.row_bytes);
  layout.b_stage_bytes = layout.b_box_bytes;
  if (plan.streaming) {
    layout.a_stages = plan.streaming->a_stages;
    layout.barrier_offset =
        layout.a_stages * layout.a_stage_bytes + plan.stages * layout.b_stage_bytes;
    layout.shared_bytes = layout.barrier_offset + 32 + 16 * (layout.a_stages + plan.stages);
    return;
  }
  // A tile of A is loaded with the first step that it serves, `stages` steps ahead at most.
  layout.a_stages = plan.stages;
  if (plan.has_halo()) {
    layout.a_stages = static_cast<int>(
        std::min(layout.block_steps / layout.reuse, divide_up(plan.stages - 1, layout.reuse) + 1));
  }
  // A warp's fragments must fall into different banks. The moments follow the last column.
  const int used = plan.tile_columns + (sizes.has_moments ? 2 : 0);
  const int skew = plan.swapped ? 4 : 8;
  layout.sums_pitch = static_cast<int>(divide_up(used - skew, 16)) * 16 + skew;
  const auto share = static_cast<int>(divide_up(plan.tile_rows, plan.splits));
  const int share_bytes = share * layout.sums_pitch * 4;
  layout.received_offset = plan.splits * share_bytes;
  layout.barrier_offset =
      std::max(layout.a_stages * layout.a_stage_bytes + plan.stages * layout.b_stage_bytes,
               layout.received_offset + (plan.splits - 1) * share_bytes);
  layout.shared_bytes = layout.barrier_offset + 16 + (plan.patch ? 16 * plan.stages : 0);
}

}  // namespace

ProductSizes sizes_of(const Product& product, const TacticRequest& request) {
  ProductSizes sizes{.batches = typical(request, product.batches()),
                     .columns = typical(request, product.columns),
                     .channel_bytes = typical(request, product.channels) * product.element_bytes(),
                     .window = product.window_size()};
  for (const RowAxis& axis : product.row_axes) {
    sizes.row_dims.push_back(typical(request, axis.size));
    sizes.rows *= sizes.row_dims.back();
  }
  measure_epilogue(product, request, sizes);
  return sizes;
}

ProductLayout layout_of(const Product& product, const ProductSizes& sizes,
                        const ProductPlan& plan) {
  ProductLayout layout;
  if (plan.patch) {
    for (size_t axis = 0; axis < sizes.row_dims.size(); ++axis) {
      layout.row_tiles *= divide_up(sizes.row_dims[axis], plan.patch->extents[axis]);
    }
    layout.steps = divide_up(sizes.channel_bytes, plan.row_bytes) * sizes.window;
    layout.reuse = plan.has_halo() ? static_cast<int>(sizes.window) : 1;
  } else {
    layout.row_tiles = divide_up(sizes.rows, plan.tile_rows);
    layout.steps = divide_up(sizes.depth_bytes(), plan.row_bytes);
  }
  layout.tiles = sizes.batches * layout.row_tiles * divide_up(sizes.columns, plan.tile_columns);
  layout.block_steps = divide_up(layout.steps / layout.reuse, plan.splits) * layout.reuse;
  layout.sum_registers = plan.tile_rows * plan.tile_columns;
  if (plan.core == Core::thin) {
    layout.shared_bytes = plan.workers / 32 * (layout.sum_registers + 2 * plan.tile_rows) * 4;
  } else {
    layout.sum_registers /= plan.workers;
    lay_out_stages(product, sizes, plan, layout);
  }
  layout.worker_registers = register_limit(plan);
  layout.spare_registers =
      layout.worker_registers - layout.sum_registers - loop_registers(product, plan);
  if (sizes.has_moments) {
    layout.spare_registers -=
        8 + 2 * static_cast<int>(divide_up(4 * int64_t{plan.tile_rows}, plan.workers));
  }
  return layout;
}

int lanes_of(const ProductSizes& sizes, const ProductPlan& plan) {
  if (plan.core == Core::thin) return 1;
  // Four threads share each run of columns.
  const int64_t columns = std::gcd(sizes.columns, plan.tile_columns);
  return plan.streaming ? static_cast<int>(std::gcd(sizes.lanes, columns / 4)) : sizes.lanes;
}

std::pair<int, int> warp_tile(const ProductPlan& plan) {
  int rows = plan.tile_rows;
  int columns = plan.tile_columns;
  for (int warps = 1; warps < plan.workers / 32; warps *= 2) (rows > columns ? rows : columns) /= 2;
  return {rows, columns};
}

std::string to_string(const ProductPlan& plan) {
  constexpr std::array cores = {"gemv", "fma", "mma", "wgmma"};
  std::string name = fmt::format("{} {}x{}", cores.at(static_cast<size_t>(plan.core)),
                                 plan.tile_rows, plan.tile_columns);
  if (plan.swapped) name += " swapped";
  if (plan.patch) {
    name += fmt::format(" {}={}x{}B", plan.has_halo() ? "halo" : "tma",
                        fmt::join(plan.patch->extents, "x"), plan.row_bytes);
  }
  name += fmt::format(" warps={} stages={} residents={}", plan.workers / 32, plan.stages,
                      plan.residents);
  if (const auto& streaming = plan.streaming) {
    name += fmt::format(" {}={}x{}", streaming->keeps_weights ? "kept" : "streamed",
                        streaming->teams, streaming->a_stages);
  }
  if (plan.splits > 1) name += fmt::format(" splits={}", plan.splits);
  return name;
}

}  // namespace quench::cuda
