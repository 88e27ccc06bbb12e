// Lists the ways in which kernels/gemm_warp_chain.cuh can compute two GEMMs.

#include <algorithm>

#include "cuda/codegen/gemm/chain.h"
#include "cuda/codegen/gemm/warp.h"

namespace quench::cuda {
namespace {

/// What a thread keeps across the loop over tiles of columns.
constexpr int chain_registers = 8;

struct RatedPlan {
  GemmPlan plan;
  double cycles = 0;
  int shared_bytes = 0;
};

/// Gives the plan as many stages as fit in `room`, if those are enough.
std::optional<RatedPlan> fitted(const Gemm& gemm, const GemmSizes& sizes, GemmPlan plan, int room,
                                const Gpu& gpu) {
  const GemmLayout facts = layout_of(gemm, sizes, plan);
  if (facts.spare_registers < chain_registers) return std::nullopt;
  const auto k_steps = static_cast<int>(facts.k_steps);
  for (plan.stages = std::min(k_steps, plan.through_registers ? 2 : 6);
       plan.stages >= std::min(k_steps, 2); --plan.stages) {
    const int bytes = layout_of(gemm, sizes, plan).shared_bytes;
    if (bytes <= room) {
      return RatedPlan{plan, estimate_chained_warp_cycles(gemm, sizes, plan, gpu), bytes};
    }
  }
  return std::nullopt;
}

/// The likeliest columns and warps for one of the GEMMs. `outline` has all else.
std::optional<RatedPlan> best_part(const Gemm& gemm, const GemmSizes& sizes, GemmPlan outline,
                                   int room, const Gpu& gpu) {
  std::optional<RatedPlan> best;
  const int warps = outline.consumer_threads / 32;
  for (int down = 1; down <= warps; down *= 2) {
    outline.warp_rows = outline.tile_rows / down;
    if (outline.warp_rows % 16 != 0 || outline.warp_rows > 64) continue;
    for (outline.warp_columns = 8; outline.warp_columns <= 64; outline.warp_columns += 8) {
      outline.tile_columns = outline.warp_columns * warps / down;
      if (outline.tile_columns / sizes.vector_width > outline.consumer_threads) continue;
      const std::optional<RatedPlan> rated = fitted(gemm, sizes, outline, room, gpu);
      if (rated && (!best || rated->cycles < best->cycles)) best = rated;
    }
  }
  return best;
}

bool suits_warps(const Gemm& gemm, const Gpu& gpu) {
  const bool has_mma =
      gpu.has_tensor_cores &&
      (gemm.math == Math::f16 || (gemm.math == Math::bf16 && gpu.architecture >= 80));
  return has_mma && gemm.batch_axes.empty() && gemm.b.is_constant() && gemm.columns.is_constant() &&
         gemm.columns.constant() % 8 == 0 && gemm.channels.is_constant() &&
         gemm.channels.constant() > 0;
}

/// With the rows, warps, occupancy and patch of `outline`.
std::optional<std::pair<double, ChainPlan>> chain_like(const GemmChain& chain, GemmPlan outline,
                                                       const Gpu& gpu) {
  const int64_t between = divide_up(chain.second_sizes.k_bytes(), 128) * 128 * outline.tile_rows;
  const int64_t room = (gpu.shared_bytes + 1024) / outline.blocks_per_sm - 1024 - between;
  if (room <= 0) return std::nullopt;
  const auto first =
      best_part(chain.first, chain.first_sizes, outline, static_cast<int>(room), gpu);
  outline.patch.reset();
  outline.chained_offset = 0;
  auto second = best_part(chain.second, chain.second_sizes, outline, static_cast<int>(room), gpu);
  if (!first || !second) return std::nullopt;
  const int offset = std::max(first->shared_bytes, second->shared_bytes);
  second->plan.chained_offset = offset;
  return std::pair(first->cycles + second->cycles,
                   ChainPlan{first->plan, second->plan, 0, offset + static_cast<int>(between)});
}

}  // namespace

std::vector<ChainPlan> warp_chain_plans(const GemmChain& chain, const Gpu& gpu) {
  if (!suits_warps(chain.first, gpu) || !suits_warps(chain.second, gpu) ||
      chain.first.math != chain.second.math) {
    return {};
  }
  std::vector<std::pair<double, ChainPlan>> rated;
  for (const int rows : {32, 64, 96, 128, 192, 256}) {
    GemmPlan outline = {MmaKind::warp, rows};
    outline.through_registers = gpu.architecture < 80;
    std::vector<std::optional<Patch>> patches = {std::nullopt};
    if (auto halo = resident_patch(chain.first, chain.first_sizes, rows)) patches.push_back(halo);
    for (const std::optional<Patch>& patch : patches) {
      outline.patch = patch;
      for (const int threads : {128, 256}) {
        outline.consumer_threads = threads;
        for (outline.blocks_per_sm = 1; outline.blocks_per_sm <= 4; ++outline.blocks_per_sm) {
          if (auto plan = chain_like(chain, outline, gpu)) rated.push_back(*std::move(plan));
        }
      }
    }
  }
  std::ranges::stable_sort(rated, {}, &std::pair<double, ChainPlan>::first);
  std::vector<ChainPlan> plans;
  for (auto& [cycles, plan] : rated) plans.push_back(std::move(plan));
  return plans;
}

}  // namespace quench::cuda
