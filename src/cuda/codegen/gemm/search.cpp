// Lists the ways to compute a GEMM.

#include <algorithm>
#include <map>

#include "cuda/codegen/gemm/plan.h"
#include "cuda/codegen/gemm/statistics.h"
#include "cuda/codegen/gemm/tma.h"
#include "cuda/codegen/gemm/warp.h"

namespace quench::cuda {
namespace {

/// The widths of wgmma that are the narrowest to cover `size` in their number of tiles.
std::vector<int> tight_widths(int64_t size, Math math) {
  std::vector<int> widths;
  for (int width = 8, step = 8; width <= 256; width += step) {
    const bool tight = width == 8 || divide_up(size, width) < divide_up(size, width - step);
    if (is_integer(math) && width >= 32) step = 16;
    // Where tiles are many, nearby widths differ little.
    if (tight && (divide_up(size, width) < 200 || width % 32 == 0)) widths.push_back(width);
  }
  return widths;
}

class PlanSearch {
 public:
  PlanSearch(const Gemm& gemm, const GemmSizes& sizes, const Gpu& gpu)
      : gemm_(gemm), sizes_(sizes), gpu_(gpu) {}

  std::vector<GemmPlan> run() {
    const bool has_mma = gemm_.math == Math::f16 || is_integer(gemm_.math) ||
                         (gemm_.math != Math::f32 && gpu_.architecture >= 80);
    if (!has_mma) {
      add_simt_plans();
    } else if (gpu_.has_wgmma_for(gemm_.math)) {
      add_warpgroup_plans();
    } else {
      add_warp_plans();
      if (!gpu_.has_tensor_cores && gemm_.math == Math::f16) add_simt_plans();
    }
    // A GEMV's block gives only a few results, so over many rows it crawls and outgrows the grid.
    if (sizes_.rows <= 8 && !sizes_.has_unbounded_rows && gemm_.a.piece_bytes == 16 &&
        gemm_.b.piece_bytes == 16) {
      add_gemv_plans();
    }
    return std::move(plans_);
  }

 private:
  GemmLayout layout(const GemmPlan& plan) const { return layout_of(gemm_, sizes_, plan); }

  /// Gives the plan as many stages as fit at its occupancy. False if those are too few.
  bool fit_stages(GemmPlan& plan) const {
    // The system keeps 1 KiB for each block.
    const int room = (gpu_.shared_bytes + 1024) / plan.blocks_per_sm - 1024;
    const int fewest_to_refill = plan.mma == MmaKind::warpgroup ? 3 : 2;
    const int64_t needed = gemm_.channels.is_constant()
                               ? layout(plan).block_k_steps
                               : std::max<int64_t>(layout(plan).block_k_steps, fewest_to_refill);
    const int most = plan.through_registers ? 2 : most_stages;
    int fits = 0;
    for (int too_many = static_cast<int>(std::min<int64_t>(needed, most)) + 1;
         too_many - fits > 1;) {
      plan.stages = (fits + too_many) / 2;
      (layout(plan).shared_bytes <= room ? fits : too_many) = plan.stages;
    }
    plan.stages = fits;
    return fits >= std::min<int64_t>(needed, fewest_to_refill);
  }

  bool may_split(const GemmPlan& plan, const GemmLayout& whole) const {
    constexpr int largest_cluster = 8;
    if (plan.mma == MmaKind::warpgroup) {
      return plan.split_k <= std::min<int64_t>(whole.k_steps / whole.a_reuse, largest_cluster);
    }
    // A second kernel must pay for its launch. The tactic also serves the greatest sizes.
    constexpr int64_t fewest_split_bytes = 256;
    constexpr double most_scratch_bytes = 64 << 20;
    const double results = real((gemm_.batches() * gemm_.rows() * gemm_.columns).range().max);
    return plan.mma == MmaKind::warp && !plan.patch && plan.split_k <= whole.k_steps &&
           plan.split_k * fewest_split_bytes <= sizes_.k_bytes() &&
           results * plan.split_k * sizeof(float) <= most_scratch_bytes;
  }

  /// Adds the plan with each split-K factor and occupancy that makes sense.
  void add_variants(GemmPlan plan) {
    if (plan.tile_columns / sizes_.vector_width > plan.consumer_threads) return;
    const GemmLayout whole = layout(plan);
    for (const int split_k : {1, 2, 3, 4, 6, 8, 16}) {
      const int64_t blocks = whole.tiles * split_k;
      plan.split_k = split_k;
      if (split_k > 1 && (blocks > 2 * int64_t{gpu_.multiprocessors} || !may_split(plan, whole))) {
        break;
      }
      // Room for one block more than the grid needs lets the next kernel start early.
      const int64_t most = std::min<int64_t>(
          divide_up(blocks, gpu_.multiprocessors) + (gpu_.launches_early() ? 1 : 0), 4);
      int stages = 0;
      for (plan.blocks_per_sm = static_cast<int>(most); plan.blocks_per_sm > 0;
           --plan.blocks_per_sm) {
        if (layout(plan).spare_registers < 0 || plan.threads() * plan.blocks_per_sm > 1024)
          continue;
        if (!fit_stages(plan) || plan.stages == stages) continue;
        stages = plan.stages;
        plans_.push_back(plan);
      }
    }
  }

  void add_simt_plans() {
    for (int rows = 16; rows <= 128; rows *= 2) {
      for (int columns = 16; columns <= 128; columns *= 2) {
        GemmPlan plan{MmaKind::simt, rows, columns, 256};
        plan.through_registers = gpu_.architecture < 80;
        add_variants(plan);
      }
    }
  }

  void add_warp_plans() {
    const auto sides = [](int64_t size, int unit) {
      // Each is a number of warps, and the least that a warp needs for so many tiles.
      std::vector<std::pair<int, int>> found;
      for (const int warps : {1, 2, 4, 8}) {
        for (int each = unit; each <= 64 && warps * each <= 256; each += unit) {
          const int64_t tiles = divide_up(size, int64_t{warps} * each);
          const bool is_tight = each == unit
                                    ? warps == 1 || warps * each < 2 * size
                                    : tiles < divide_up(size, int64_t{warps} * (each - unit));
          if (is_tight && (each % 16 == 0 || tiles <= 4)) found.emplace_back(warps, each);
        }
      }
      return found;
    };
    for (const auto& [down, rows] : sides(sizes_.rows, 16)) {
      for (const auto& [across, columns] : sides(sizes_.columns, 8)) {
        // Far from square, a warp reads more of shared memory than the same tile needs.
        if ((down > 1 && columns > 2 * rows) || (across > 1 && rows > 2 * columns)) continue;
        GemmPlan plan{MmaKind::warp, down * rows, across * columns};
        plan.through_registers = gpu_.architecture < 80;
        plan.warp_rows = rows;
        plan.warp_columns = columns;
        for (const int warps : {4, 8}) {
          const int teams = warps / (down * across);
          plan.consumer_threads = 32 * warps;
          plan.row_bytes = 128 * teams;
          if (teams == 1 || (teams > 1 && may_form_teams(plan))) add_warp_loads(plan);
        }
      }
    }
  }

  /// Teams keep the warps busy where tiles must be small to fill the chip. Without them a tile
  /// has four warps at least.
  bool may_form_teams(const GemmPlan& plan) const {
    const bool is_least = plan.consumer_threads == 128 && plan.tile_rows * plan.tile_columns <= 512;
    return is_least || (plan.row_bytes < 2 * sizes_.k_bytes() &&
                        layout(plan).tiles <= 4 * int64_t{gpu_.multiprocessors});
  }

  /// Adds the plan with each way to load its operands.
  void add_warp_loads(GemmPlan plan) {
    add_variants(plan);
    const auto [halo, is_new] = resident_patches_.try_emplace(plan.tile_rows);
    if (is_new) halo->second = resident_patch(gemm_, sizes_, plan.tile_rows);
    plan.patch = halo->second;
    if (plan.patch) add_variants(plan);
    if (gpu_.has_tma() && plan.teams() == 1 && sizes_.channel_bytes >= 128 &&
        fits_tensor_maps(gemm_)) {
      plan.patch = plain_patch_of(plan.tile_rows);
      add_variants(plan);
    }
  }

  const Patch& plain_patch_of(int tile_rows) {
    auto& patch = plain_patches_[tile_rows / 8];
    if (!patch) patch = plain_patch(gemm_, sizes_, tile_rows);
    return *patch;
  }

  void add_warpgroup_plans() {
    const bool uses_tma = fits_tensor_maps(gemm_);
    for (const bool swapped : {false, true}) {
      const int64_t left_size = swapped ? sizes_.columns : sizes_.rows;
      for (const int width : tight_widths(swapped ? sizes_.rows : sizes_.columns, gemm_.math)) {
        for (const auto& [groups, slabs] : {std::pair(1, 1),
                                            {1, 2},
                                            {1, 4},
                                            {2, 1},
                                            {2, 2},
                                            {2, 4},
                                            {3, 1},
                                            {3, 2},
                                            {4, 1},
                                            {4, 2}}) {
          const int left = 64 * groups * slabs;
          if (left - 64 >= left_size || slabs * width > 256 || (swapped && left > 256)) continue;
          const GemmPlan plan{MmaKind::warpgroup, swapped ? width : left, swapped ? left : width,
                              128 * groups, swapped};
          // TMA is slow on short rows, which cp.async can pack together.
          if (!uses_tma || (sizes_.window > 1 && sizes_.channel_bytes < 128)) add_variants(plan);
          if (uses_tma) add_tma_plans(plan);
        }
      }
    }
  }

  void add_tma_plans(GemmPlan plan) {
    if (!sizes_.has_moments) plan.row_bytes = power_of_two_for(sizes_.channel_bytes, 32, 128);
    plan.patch = plain_patch_of(plan.tile_rows);
    add_variants(plan);
    plan.patch = halo_patch(gemm_, sizes_, plan.slab_rows(), plan.tile_rows / plan.slab_rows());
    if (plan.patch) add_variants(plan);
  }

  /// A step is 16 bytes for each thread, and a stage is the registers that hold one.
  void add_gemv_plans() {
    const int rows = power_of_two_for(sizes_.rows, 1, 8);
    const int64_t chunks = divide_up(sizes_.k_bytes(), 16);
    for (int stages = 1; stages <= 4 && (stages - 1) * 32 < chunks; ++stages) {
      const auto consumer_threads =
          static_cast<int>(std::min<int64_t>(divide_up(chunks, 32 * stages) * 32, 512));
      for (int columns = sizes_.pairs_columns ? 2 : 1;
           columns <= 16 && rows * columns <= std::min(consumer_threads, 64); columns *= 2) {
        GemmPlan plan{MmaKind::gemv, rows, columns, consumer_threads};
        plan.row_bytes = 16 * consumer_threads;
        plan.stages = stages;
        if (stages * columns <= 16 && layout(plan).spare_registers >= 0) plans_.push_back(plan);
      }
    }
  }

  const Gemm& gemm_;
  const GemmSizes& sizes_;
  const Gpu& gpu_;
  std::array<std::optional<Patch>, 512 / 8 + 1> plain_patches_;  ///< By rows / 8.
  std::map<int, std::optional<Patch>> resident_patches_;         ///< By rows.
  std::vector<GemmPlan> plans_;
};

}  // namespace

std::vector<GemmPlan> possible_plans(const Gemm& gemm, const GemmSizes& sizes, const Gpu& gpu) {
  std::vector<GemmPlan> plans;
  if (sizes.prologue_instructions == 0) plans = PlanSearch(gemm, sizes, gpu).run();
  std::ranges::move(persistent_plans(gemm, sizes, gpu), std::back_inserter(plans));
  std::erase_if(plans, [&](const GemmPlan& plan) { return !suits_statistics(sizes, plan); });
  return plans;
}

}  // namespace quench::cuda
