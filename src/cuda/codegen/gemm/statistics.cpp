#include "cuda/codegen/gemm/statistics.h"

#include <numeric>

#include "schedule/column_sums.h"
#include "schedule/moments.h"

namespace quench::cuda {
namespace {

/// The most consumer warps of a block that sums columns. Each has a slot.
constexpr int summing_warps = 8;

bool suits_row_sums(const GemmSizes& sizes, const GemmPlan& plan) {
  if (plan.mma == MmaKind::gemv) return sizes.loaded_slots == 0 && sizes.stored_slots == 0;
  // A slot has the columns that the threads of one warp can add up by shuffles.
  const int width = plan.persistent ? plan.tile_columns
                                    : std::gcd(plan.tile_columns, warp_size * sizes.vector_width);
  return sizes.stored_slots == 0 || divide_up(sizes.columns, width) <= sizes.stored_slots;
}

bool suits_column_sums(const GemmSizes& sizes, const GemmPlan& plan) {
  if (!plan.persistent || !plan.patch || vector_width_of(sizes, plan) < 4 ||
      plan.persistent->consumer_groups * plan.consumer_threads > summing_warps * warp_size) {
    return false;
  }
  // No tile may have rows of two images.
  const int64_t spanned = sizes.rows / sizes.row_dims[0] * plan.patch->extents[0];
  return sizes.is_one_image || sizes.image_rows % spanned == 0;
}

}  // namespace

void absorb_statistics(Schedule& schedule, const Gpu& gpu) {
  // Sums in the epilogue rule out the libraries, which only Hopper's kernels can do without.
  absorb_moments(schedule, [&](const Region& product) {
    return gpu.has_wgmma_for(gemm_of(schedule, product).math);
  });
  if (!gpu.has_hopper_kernels()) return;
  std::vector<int64_t> hints;
  for (const Expr& symbol : schedule.symbols) hints.push_back(symbol.hint());
  sum_columns_in_products(schedule, summing_warps * gpu.multiprocessors, [&](const Region& region) {
    const Gemm gemm = gemm_of(schedule, region);
    const auto is_fixed = [](const RowAxis& axis) { return axis.size.is_constant(); };
    return std::all_of(gemm.row_axes.begin() + 1, gemm.row_axes.end(), is_fixed) &&
           !possible_plans(gemm, sizes_of(gemm, {schedule, region, gpu, hints}), gpu).empty();
  });
}

bool suits_statistics(const GemmSizes& sizes, const GemmPlan& plan) {
  return suits_row_sums(sizes, plan) && (sizes.image_rows == 0 || suits_column_sums(sizes, plan));
}

}  // namespace quench::cuda
