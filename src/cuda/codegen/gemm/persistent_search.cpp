// Lists the ways in which kernels/gemm_persistent.cuh can compute a GEMM.

#include <algorithm>

#include "cuda/codegen/gemm/plan.h"
#include "cuda/codegen/gemm/tma.h"

namespace quench::cuda {
namespace {

/// What the epilogue needs beside the accumulators, which stay in their registers.
constexpr int epilogue_registers = 22;

bool can_be_persistent(const Gemm& gemm, const GemmSizes& sizes, const Gpu& gpu) {
  return gpu.has_wgmma_for(gemm.math) && gemm.math != Math::f32 && gemm.batch_axes.empty() &&
         gemm.b.is_constant() && sizes.columns % (sizes.columns == 8 ? 8 : 16) == 0 &&
         !sizes.has_misaligned_rows && fits_tensor_maps(gemm);
}

class PersistentSearch {
 public:
  PersistentSearch(const Gemm& gemm, const GemmSizes& sizes, const Gpu& gpu)
      : gemm_(gemm), sizes_(sizes), gpu_(gpu) {}

  std::vector<GemmPlan> run() {
    for (const auto& [groups, slabs] :
         {std::pair(1, 1), {1, 2}, {1, 4}, {2, 1}, {2, 2}, {3, 1}, {4, 1}}) {
      const int rows = 64 * groups * slabs;
      if (rows - 64 >= sizes_.rows) continue;
      for (const auto& patch : {std::optional(plain_patch(gemm_, sizes_, rows)),
                                halo_patch(gemm_, sizes_, 64, groups * slabs)}) {
        for (int columns = sizes_.columns == 8 ? 8 : 16;
             patch && columns <= 256 && columns * slabs <= 384; columns += 16) {
          const bool is_useful =
              columns < sizes_.columns + 16 && (columns % 32 == 0 || sizes_.columns % columns == 0);
          if (is_useful)
            add_variants({MmaKind::warpgroup, rows, columns, 128 * groups, false, patch});
        }
      }
    }
    return std::move(plans_);
  }

 private:
  GemmLayout layout(const GemmPlan& plan) const { return layout_of(gemm_, sizes_, plan); }

  void add_variants(GemmPlan plan) {
    if (!sizes_.has_moments) plan.row_bytes = power_of_two_for(sizes_.channel_bytes, 32, 128);
    const int64_t tiles = layout(plan).tiles;
    const auto column_tiles = static_cast<int>(divide_up(sizes_.columns, plan.tile_columns));
    const bool repeats = tiles > gpu_.multiprocessors;
    for (const bool stationary_weights : {false, true}) {
      const int blocks =
          gpu_.multiprocessors - (stationary_weights ? gpu_.multiprocessors % column_tiles : 0);
      for (int consumer_groups = 1;
           consumer_groups <= (repeats && plan.consumer_threads <= 256 ? 2 : 1);
           ++consumer_groups) {
        // Room for a second block lets the next kernel start early, which matters only to a short
        // one.
        for (plan.blocks_per_sm = 1; blocks > 0 && plan.blocks_per_sm <= (repeats ? 1 : 2);
             ++plan.blocks_per_sm) {
          add_if_it_fits(plan, {blocks, consumer_groups, 1, stationary_weights,
                                repeats && consumer_groups * plan.consumer_threads > 128});
        }
      }
    }
  }

  /// A stage must serve the whole window, or its elements would be transformed again and again.
  /// ptxas wants the registers of any one wgmma within the count that the block starts with.
  bool suits_prologue(const GemmPlan& plan) const {
    const int first_registers = 65536 / plan.threads() / plan.blocks_per_sm / 8 * 8;
    return (sizes_.window == 1 || plan.has_halo()) &&
           first_registers >= std::max(prologue_registers, plan.tile_columns / 2 + 32);
  }

  /// Divides shared memory so that both operands are about equally far ahead.
  void add_if_it_fits(GemmPlan plan, PersistentPlan persistent) {
    persistent.has_prologue = sizes_.prologue_instructions > 0;
    plan.persistent = persistent;
    if (persistent.has_prologue && !suits_prologue(plan)) return;
    const GemmLayout facts = layout(plan);
    // Promoted sums have left their registers by the time of the epilogue.
    const int freed = facts.promotion_steps > 0 ? facts.accumulator_registers / 2 : 0;
    if (facts.spare_registers <
        std::max(epilogue_registers - freed, 0) + sizes_.constant_registers / 2)
      return;
    const int room = (gpu_.shared_bytes + 1024) / plan.blocks_per_sm - 1024;
    const int64_t k_steps = facts.k_steps * divide_up(facts.tiles, persistent.blocks);
    for (auto ahead = static_cast<int>(
             std::clamp<int64_t>(k_steps, 2, int64_t{most_stages} * facts.a_reuse));
         ahead >= std::min<int64_t>(std::max<int64_t>(k_steps, 2), 3); --ahead) {
      // A stage is released when the next one is in use, so a ring needs two. A prologue holds one.
      persistent.a_stages = static_cast<int>(
          std::max<int64_t>(divide_up(ahead, facts.a_reuse), persistent.has_prologue ? 3 : 2));
      plan.stages = persistent.stationary_weights ? static_cast<int>(facts.k_steps)
                                                  : std::min(ahead, most_stages);
      const int bytes =
          persistent.a_stages * (facts.a_stage_bytes + (persistent.has_prologue ? 32 : 16)) +
          plan.stages * (facts.b_stage_bytes + 16) + 32;
      if (bytes > room) continue;
      plan.persistent = persistent;
      plans_.push_back(plan);
      return add_multicast(plan, persistent, facts);
    }
  }

  /// Where the whole chip streams long rows, the L2 cache is what limits it.
  void add_multicast(GemmPlan plan, PersistentPlan persistent, const GemmLayout& facts) {
    if (persistent.stationary_weights || plan.blocks_per_sm > 1 || facts.k_steps < 4 ||
        2 * facts.tiles < gpu_.multiprocessors || gpu_.multiprocessors < 2) {
      return;
    }
    persistent.blocks -= persistent.blocks % 2;
    for (const Multicast shared : {Multicast::a, Multicast::b}) {
      persistent.multicast = shared;
      plan.persistent = persistent;
      const bool has_pairs =
          shared == Multicast::a ? sizes_.columns > plan.tile_columns : facts.row_tiles > 1;
      const int a_bytes = facts.a_box_bytes / facts.a_reuse;
      const bool is_minor = shared == Multicast::a ? 2 * a_bytes < facts.b_box_bytes
                                                   : 2 * facts.b_box_bytes < a_bytes;
      const bool can_share = shared == Multicast::b || !persistent.has_prologue;
      if (has_pairs && !is_minor && can_share) plans_.push_back(plan);
    }
  }

  const Gemm& gemm_;
  const GemmSizes& sizes_;
  const Gpu& gpu_;
  std::vector<GemmPlan> plans_;
};

}  // namespace

std::vector<GemmPlan> persistent_plans(const Gemm& gemm, const GemmSizes& sizes, const Gpu& gpu) {
  if (!can_be_persistent(gemm, sizes, gpu)) return {};
  return PersistentSearch(gemm, sizes, gpu).run();
}

}  // namespace quench::cuda
