#pragma once

#include "cuda/codegen/gemm/plan.h"
#include "cuda/codegen/kernel_writer.h"

/// What only the plans with mma.sync need. See kernels/gemm_warp.cuh.
namespace quench::cuda {

/// The best patch of at most `tile_rows` rows to keep in shared memory, if any saves loads.
std::optional<Patch> resident_patch(const Gemm& gemm, const GemmSizes& sizes, int tile_rows);

/// How many times as long ldmatrix takes over the rows of a resident patch, for bank conflicts.
double conflicts_in(const Gemm& gemm, const Dims& extents);

/// All but the tile's accumulators.
int warp_loop_registers(const Gemm& gemm, const GemmPlan& plan);

/// Completes the layout of a plan that loads with cp.async.
void lay_out_for_warps(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan,
                       GemmLayout& layout);

/// For the plan's name.
std::string describe_warps(const GemmPlan& plan);

double estimate_warp_cycles(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan,
                            const Gpu& gpu);

/// The same as part of a chain, whose blocks each take all the columns of a tile of rows.
double estimate_chained_warp_cycles(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan,
                                    const Gpu& gpu);

void add_warp_members(KernelWriter& writer, const Gemm& gemm, const GemmSizes& sizes,
                      const GemmPlan& plan);

/// Makes the tactic's kernel the first of kernels/gemm_split.cuh, and adds the second.
void add_sum_of_splits(KernelTactic& tactic, KernelWriter& writer, const Gemm& gemm,
                       const GemmSizes& sizes, const GemmPlan& plan);

}  // namespace quench::cuda
