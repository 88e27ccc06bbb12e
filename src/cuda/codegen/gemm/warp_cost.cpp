// A cost model for the plans with mma.sync.

#include <algorithm>
#include <cmath>

#include "cuda/codegen/gemm/warp.h"

namespace quench::cuda {
namespace {

/// The products of a row and a column, over 32 bytes of K, that a multiprocessor's mma.sync does in
/// a cycle. These are from the data sheets of the data-centre cards.
double mma_rate_of(const Gpu& gpu) {
  if (!gpu.has_tensor_cores) return 6;  // A guess: like FMAs.
  if (gpu.architecture >= 90 && gpu.architecture < 120) return 128;
  return gpu.architecture == 80 || gpu.architecture == 87 ? 64 : 32;
}

constexpr double cycles_per_microsecond = 1800;

class WarpEstimate {
 public:
  WarpEstimate(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan, const Gpu& gpu,
               bool is_chained = false)
      : gemm_(gemm),
        sizes_(sizes),
        plan_(plan),
        layout_(layout_of(gemm, sizes, plan)),
        gpu_(gpu),
        blocks_(real(is_chained ? layout_.row_tiles : layout_.tiles * plan.split_k)),
        waves_(std::ceil(blocks_ / gpu.multiprocessors)),
        warps_(plan.consumer_threads / 32.0),
        k_steps_(real(layout_.block_k_steps)),
        is_resident_(plan.patch && plan.patch->is_resident) {}

  double cycles() const {
    return std::hypot(launch_cycles + work_cycles() + split_cycles(), memory_cycles());
  }

  /// For each block to compute one tile.
  double work_cycles() const {
    const double loop = blend(k_steps_ * step_cycles(), load_cycles(), loop_overlap);
    const double ends = prologue_cycles() + epilogue_cycles();
    const double alone = load_latency + ends * (1 + lone_warp_loss * 4 / warps_) +
                         blend(loop, loop_latency(), latency_overlap);
    // Co-resident blocks hide each other's latency, but share the multiprocessor.
    const double busy = block_cycles + blend(loop, ends, block_overlap);
    const double rounds = std::ceil(waves_ / plan_.blocks_per_sm);
    return std::max(alone + (waves_ - 1) * busy,
                    rounds * alone + (waves_ - rounds) * interference * busy);
  }

 private:
  // Fitted to bench/kernels on Hopper. Times are in clock cycles, and rates in bytes for each cycle
  // and multiprocessor.
  static constexpr double launch_cycles = 1700;
  static constexpr double block_cycles = 97;
  static constexpr double load_latency = 770;
  static constexpr double refill_latency = 920;
  static constexpr double least_step = 210;
  static constexpr double l2_rate = 68;
  static constexpr double inflow_rate = 86;
  static constexpr double staging_rate = 64;
  static constexpr double outflow_rate = 29;
  static constexpr double lone_mma_loss =
      0.24;  // In a scheduler that has no other warp to turn to.
  static constexpr double lone_warp_loss = 0.9;
  static constexpr double shared_slack = 0.87;
  static constexpr double loop_issue = 2.8;
  static constexpr double prologue_issue = 0.36;
  static constexpr double patch_slack = 1.7;
  static constexpr double epilogue_issue = 0.5;
  static constexpr double moment_pass_cycles = 70;
  static constexpr double team_cycles = 84;
  static constexpr double interference = 0.89;
  static constexpr double second_kernel_cycles = 3200;
  static constexpr double memory_slack = 0.96;
  // For blend().
  static constexpr double step_overlap = 2;
  static constexpr double loop_overlap = 5.1;
  static constexpr double latency_overlap = 2.7;
  static constexpr double block_overlap = 1.5;

  /// Of two things that overlap: not at all if `overlap` is 1, and the better the more it is.
  static double blend(double a, double b, double overlap) {
    return std::pow(std::pow(a, overlap) + std::pow(b, overlap), 1 / overlap);
  }

  double memory_cycles() const {
    const double others = real(sizes_.batches * sizes_.rows) *
                          (real(sizes_.channel_bytes) +
                           real(sizes_.columns) * sizes_.epilogue_bytes / sizes_.vector_width);
    const double weights = real(sizes_.batches * sizes_.columns * sizes_.k_bytes());
    const double bytes = weights + std::max(others - real(gpu_.l2_bytes) / 2, 0.0);
    return memory_slack * bytes * cycles_per_microsecond /
           std::max(gpu_.memory_bytes_per_microsecond, 1e4);
  }

  /// Of one scheduler, for the cp.asyncs of a step.
  double copy_instructions() const {
    if (plan_.uses_tma()) return 0;
    const auto pieces = [&](const GemmOperand& operand, int rows) {
      return std::ceil(rows * 8.0 / plan_.consumer_threads) * 16 / operand.piece_bytes;
    };
    const double a = is_resident_ || plan_.chained_offset ? 0 : pieces(gemm_.a, plan_.tile_rows);
    const double b = pieces(gemm_.b, plan_.tile_columns);
    const double each = sizes_.window > 1 && !is_resident_ ? 9 * a + 16 : 2 * a;
    return plan_.teams() * (each + 2 * b + 10) * warps_ / 4;
  }

  double prologue_cycles() const {
    return prologue_issue * std::min<double>(plan_.stages, k_steps_) * copy_instructions() +
           (is_resident_ ? patch_slack * transfer_cycles(layout_.a_box_bytes) : 0);
  }

  /// That the tensor cores, shared memory and the schedulers take for one step of a block.
  double step_cycles() const {
    const double height = plan_.warp_rows / 16.0;
    const double width = std::ceil(plan_.warp_columns / 16.0);
    const double neighbours = warps_ / 4 * std::min<double>(plan_.blocks_per_sm, waves_);
    const double mma = 4 * warps_ * plan_.warp_rows * plan_.warp_columns / mma_rate_of(gpu_) *
                       (1 + lone_mma_loss / (neighbours * neighbours));
    const double conflicts =
        plan_.patch && is_resident_ ? conflicts_in(gemm_, plan_.patch->extents) : 1;
    const double shared = 16 * warps_ * (height * conflicts + width) + streamed_bytes() / 128;
    const double rounding = gemm_.math == Math::tf32 && !plan_.uses_tma() ? 4 : 0;
    const double slice = (height + width) * (1 + rounding) + height * plan_.warp_columns / 8 +
                         (is_resident_ ? 10 + height : 2);
    const double issue = (4 * slice + moment_instructions()) * warps_ / 4 +
                         (k_steps_ > plan_.stages ? copy_instructions() : 0);
    return blend(blend(mma, shared_slack * shared, step_overlap), loop_issue * issue, step_overlap);
  }

  double moment_instructions() const {
    if (!sizes_.has_moments) return 0;
    const double passes = std::ceil(plan_.tile_rows / 8.0 / warps_) * plan_.teams();
    return passes * moment_pass_cycles * 2 / gemm_.element_bytes();
  }

  double streamed_bytes() const {
    return (is_resident_ ? 0 : layout_.a_box_bytes) + layout_.b_box_bytes;
  }

  /// For each block to load so much, as its multiprocessor and the L2 cache allow.
  double transfer_cycles(double bytes) const {
    const double share = blocks_ / waves_ / gpu_.multiprocessors;
    return bytes * std::max(1 / inflow_rate, share / l2_rate);
  }

  double load_cycles() const {
    const double whole = real(sizes_.k_bytes()) / plan_.row_bytes / plan_.split_k;
    return transfer_cycles(streamed_bytes() * whole);
  }

  /// The least that a block's loop takes, however little it has to do.
  double loop_latency() const {
    const double refills = std::max(0.0, k_steps_ - plan_.stages);
    return std::max(k_steps_ * least_step,
                    refills / std::max(plan_.stages - 1, 1) * refill_latency);
  }

  double epilogue_cycles() const {
    const double area = plan_.tile_rows * plan_.tile_columns;
    const double staging =
        4 * area / staging_rate +
        (plan_.teams() > 1 ? team_cycles + 4 * area * plan_.teams() / staging_rate : 0);
    if (plan_.split_k > 1) return staging + 4 * area / outflow_rate;
    const double calls = area / sizes_.vector_width;
    return staging + std::hypot(epilogue_issue * calls * sizes_.epilogue_instructions / 128,
                                calls * sizes_.epilogue_bytes / outflow_rate);
  }

  double split_cycles() const {
    if (plan_.split_k == 1) return 0;
    return second_kernel_cycles +
           blocks_ * 4 * plan_.tile_rows * plan_.tile_columns / gpu_.multiprocessors / l2_rate;
  }

  const Gemm& gemm_;
  const GemmSizes& sizes_;
  const GemmPlan& plan_;
  GemmLayout layout_;
  const Gpu& gpu_;
  double blocks_;
  double waves_;  ///< The blocks of the busiest multiprocessor.
  double warps_;
  double k_steps_;
  bool is_resident_;
};

}  // namespace

double estimate_warp_cycles(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan,
                            const Gpu& gpu) {
  return WarpEstimate(gemm, sizes, plan, gpu).cycles();
}

double estimate_chained_warp_cycles(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan,
                                    const Gpu& gpu) {
  return real(divide_up(sizes.columns, plan.tile_columns)) *
         WarpEstimate(gemm, sizes, plan, gpu, /*is_chained=*/true).work_cycles();
}

}  // namespace quench::cuda
