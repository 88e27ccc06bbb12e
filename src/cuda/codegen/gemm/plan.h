#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/codegen/gemm/gemm.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {

/// A GEMM at the sizes that it should be fast at, and what its epilogue asks of a kernel.
struct GemmSizes {
  int64_t batches = 1;
  Dims row_dims;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t channel_bytes = 0;
  int64_t window = 1;
  /// Whether some run may have more rows than a 32-bit count of the results allows.
  bool has_unbounded_rows = false;

  bool has_moments = false;
  int loaded_slots = 0;    ///< Of the RowSums that spare the main loop from gathering moments.
  int stored_slots = 0;    ///< Of those that the epilogue writes.
  int64_t image_rows = 0;  ///< Of the ColumnSums that it writes.
  bool is_one_image = false;
  bool pairs_columns = false;
  /// Of the result. A register epilogue, in which a warp has eight rows, would waste its sectors.
  bool has_misaligned_rows = false;
  bool stores_transposed = false;  ///< Whether some store has the rows adjacent in memory.
  int vector_width = 8;
  int constant_registers = 0;  ///< For a bias and the like.
  /// For each call of the epilogue, that is for one vector.
  int fetched_registers = 0;
  int epilogue_instructions = 0;
  int epilogue_bytes = 0;
  int prologue_instructions = 0;  ///< For each 16 bytes of A; 0 without a prologue.

  int64_t k_bytes() const { return channel_bytes * window; }
  /// Whether each multiprocessor multiplies for some five microseconds or more.
  bool is_large(const Gpu& gpu) const {
    return real(batches * rows) * real(columns) * real(k_bytes()) > 3e7 * gpu.multiprocessors;
  }
};

/// The rows of a tile, as a box over the GEMM's row axes.
struct Patch {
  Dims extents;
  /// If set, the patch is loaded once with its halo, rather than once for each position of the
  /// window. wgmma then needs its rows in evenly spaced groups of 8: a group lies along the
  /// innermost axis, and the groups of one instruction follow each other along this axis.
  std::optional<int> group_axis;
  /// Whether cp.async loads it, with its halo and all its channels, rather than TMA.
  bool is_resident = false;
};

inline constexpr int most_stages = 32;
/// What the warpgroup of a prologue keeps after setmaxnreg.
inline constexpr int prologue_registers = 96;

/// The operand that a cluster of two blocks shares.
enum class Multicast : std::uint8_t { none, a, b };

/// The part of a plan that only gemm_persistent.cuh has.
struct PersistentPlan {
  int blocks = 1;
  int consumer_groups = 1;  ///< 2 for ping-pong.
  int a_stages = 1;
  bool stationary_weights = false;  ///< If so, B has a stage for each step.
  /// Whether the producers fill a warpgroup, so that setmaxnreg can give consumers their registers.
  bool reallocates_registers = false;
  Multicast multicast = Multicast::none;
  int reserved_registers = 0;  ///< For the accumulators of the next GEMM of a chain.
  bool has_prologue = false;   ///< Which takes a warpgroup of its own.
};

/// What does the multiplying.
enum class MmaKind : std::uint8_t {
  gemv,       ///< FMAs on operands in registers: gemv.cuh.
  simt,       ///< FMAs on tiles in shared memory: gemm_mma.cuh.
  warp,       ///< mma.sync: gemm_warp.cuh, and warp.h here.
  warpgroup,  ///< wgmma: gemm_wgmma.cuh.
};

/// How one kernel computes a GEMM.
struct GemmPlan {
  MmaKind mma = MmaKind::simt;
  int tile_rows = 0;
  int tile_columns = 0;
  int consumer_threads = 128;  ///< Those that multiply one tile.
  /// Whether the columns take the 64-wide side of wgmma.
  bool swapped = false;
  /// Set if TMA loads the operands, or A is resident. Otherwise the consumers do, with cp.async.
  std::optional<Patch> patch;
  int row_bytes = 128;  ///< The bytes of K in one step.
  int stages = 1;
  int split_k = 1;        ///< The blocks that divide K.
  int blocks_per_sm = 1;  ///< The occupancy that the plan aims at.
  std::optional<PersistentPlan> persistent;
  /// For want of cp.async, the next step waits in registers. Then two stages are enough.
  bool through_registers = false;
  /// With MmaKind::warp, a warp's part of the tile. More warps than cover it divide K, in teams.
  int warp_rows = 0;
  int warp_columns = 0;
  /// If it is the second of such a chain: where in shared memory the first leaves its A.
  std::optional<int> chained_offset;

  bool uses_tma() const { return patch && !patch->is_resident; }
  int teams() const { return std::max(row_bytes / 128, 1); }
  /// The splits of gemm_warp.cuh form no cluster, and meet in scratch.
  int cluster_splits() const { return warp_rows > 0 ? 1 : split_k; }
  bool has_halo() const { return patch && patch->group_axis; }
  Multicast multicast() const { return persistent ? persistent->multicast : Multicast::none; }
  /// The tiles of a cluster, down and across.
  int cluster_rows() const { return multicast() == Multicast::b ? 2 : 1; }
  int cluster_columns() const { return multicast() == Multicast::a ? 2 : 1; }
  int threads() const {
    if (persistent) {
      return persistent->consumer_groups * consumer_threads + (persistent->has_prologue ? 128 : 0) +
             (persistent->reallocates_registers ? 128 : 64);
    }
    return consumer_threads + (uses_tma() ? 32 : 0);
  }
  /// What a producer thread keeps after setmaxnreg. Two consumer warpgroups can use all the rest.
  int producer_registers() const {
    if (persistent && persistent->has_prologue) return 32;
    return tile_rows * tile_columns > 176 * consumer_threads ? 24 : 32;
  }
  /// The rows of A that one wgmma takes.
  int slab_rows() const { return swapped ? tile_rows : 64; }
};

/// What follows from a plan.
struct GemmLayout {
  int64_t tiles = 1;
  int64_t row_tiles = 1;
  int64_t k_steps = 1;  ///< Of a whole tile.
  int64_t block_k_steps = 1;
  int a_reuse = 1;          ///< The steps that one tile of A serves.
  int promotion_steps = 0;  ///< After so many, FP8 sums move out of wgmma's reach. 0 is never.
  int a_stages = 1;
  int a_box_bytes = 0;  ///< What one load brings.
  int b_box_bytes = 0;
  int a_stage_bytes = 0;
  int b_stage_bytes = 0;
  int accumulator_pitch = 0;  ///< In floats, of the tile that the epilogue reads.
  int received_offset = 0;    ///< Of the slices from the other splits.
  int barrier_offset = 0;
  int shared_bytes = 0;
  int spare_registers = 0;  ///< Of a consumer, in the main loop. Negative if it would spill.
  int accumulator_registers = 0;
  int consumer_registers = 0;
};

GemmSizes sizes_of(const Gemm& gemm, const TacticRequest& request);
GemmLayout layout_of(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan);
/// Equal only for equal plans.
std::string to_string(const GemmPlan& plan);

/// The adjacent columns that one call of the epilogue takes.
int vector_width_of(const GemmSizes& sizes, const GemmPlan& plan);

/// Every plan that is right for the GEMM and fits the GPU. Only sums of columns or a prologue may
/// leave none.
std::vector<GemmPlan> possible_plans(const Gemm& gemm, const GemmSizes& sizes, const Gpu& gpu);

/// Those of them that are persistent.
std::vector<GemmPlan> persistent_plans(const Gemm& gemm, const GemmSizes& sizes, const Gpu& gpu);

/// A guess at the kernel's time in a chain of kernels, in clock cycles.
double estimate_cycles(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan,
                       const Gpu& gpu);

/// Up to `count` plans that promise to be fast and are unlike each other, the best first.
std::vector<GemmPlan> likeliest_plans(const Gemm& gemm, const GemmSizes& sizes, const Gpu& gpu,
                                      int count);

KernelTactic write_gemm(const TacticRequest& request, const Gemm& gemm, const GemmSizes& sizes,
                        const GemmPlan& plan);

}  // namespace quench::cuda
