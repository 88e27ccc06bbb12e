#pragma once

#include <vector>

#include "cuda/codegen/gemm/plan.h"

namespace quench::cuda {

/// The two GEMMs of a region with a NextProduct.
struct GemmChain {
  Region second_region;
  Gemm first, second;
  GemmSizes first_sizes, second_sizes;

  explicit GemmChain(const TacticRequest& request);
};

/// How kernels/gemm_chain.cuh computes them. Both plans are persistent, and have the same rows and
/// warps. The first has the stages: those of its A, and a ring for the weights of both.
struct ChainPlan {
  GemmPlan first, second;
  int weights_stage_bytes = 0;
  int barrier_offset = 0;

  int shared_bytes() const;
  std::string name() const;
};

/// Every plan that is right for the chain and fits the GPU, the likeliest first.
std::vector<ChainPlan> chain_plans(const GemmChain& chain, const Gpu& gpu);

/// Those of them for kernels/gemm_warp_chain.cuh, which have no stages in common.
std::vector<ChainPlan> warp_chain_plans(const GemmChain& chain, const Gpu& gpu);

KernelTactic write_chain(const TacticRequest& request, const GemmChain& chain,
                         const ChainPlan& plan);

}  // namespace quench::cuda
