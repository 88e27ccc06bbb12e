#pragma once

#include "cuda/codegen/gemm/plan.h"
#include "cuda/codegen/kernel_writer.h"

/// Products with packed weights: kernels/packed_gemv.cuh and kernels/packed_gemm.cuh.
namespace quench::cuda {

struct PackedPlan {
  /// The tiles. Its `mma` only tells the kernel: gemv, or simt for the multistage one.
  GemmPlan gemm;
  MmaKind mma = MmaKind::warp;  ///< What multiplies, in either kernel.
  GemmLayout layout;
  int step_chunks = 1;  ///< Each is 64 of K.
  int weights_offset = 0;
  int sums_offset = 0;
};

/// Equal only for equal plans.
std::string to_string(const PackedPlan& plan);

/// Up to `count` plans that promise to be fast and are unlike each other, the best first.
std::vector<PackedPlan> likeliest_packed_plans(const TacticRequest& request, const Gemm& gemm,
                                               const GemmSizes& sizes, int count);

/// The members of a Problem that do not depend on how B lies in memory.
void write_all_but_b(KernelWriter& writer, const Region& region, const Gemm& gemm,
                     const GemmSizes& sizes, const GemmPlan& plan, const GemmLayout& layout);

}  // namespace quench::cuda
