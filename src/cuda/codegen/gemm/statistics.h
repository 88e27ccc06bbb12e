#pragma once

#include "cuda/codegen/gemm/plan.h"

/// The statistics of norms, as GEMMs gather them.
namespace quench::cuda {

/// Gives the products what this GPU's kernels can do of schedule/moments.h and column_sums.h.
void absorb_statistics(Schedule& schedule, const Gpu& gpu);

/// Whether the plan can use the sums that come with A, and give those that the epilogue writes.
bool suits_statistics(const GemmSizes& sizes, const GemmPlan& plan);

}  // namespace quench::cuda
