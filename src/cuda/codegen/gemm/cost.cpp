// A cost model for GEMM plans, so that only a few need to be compiled and timed.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/codegen/gemm/warp.h"

namespace quench::cuda {
namespace {

// Fitted to bench/kernels on Hopper. Times are in clock cycles, and rates in bytes for each cycle
// and multiprocessor.
constexpr double launch_cycles = 670;
constexpr double late_launch_cycles = 490;  // If the next kernel finds no room beside this one.
constexpr double block_cycles = 94;
constexpr double load_latency = 1100;
constexpr double cluster_cycles = 1200;
constexpr double cluster_crowding = 590;
constexpr double multicast_cycles = 1000;
constexpr double multicast_saving = 0.1;  // Of the time that the shared operand takes to load.
constexpr double cluster_rate = 8.1;
constexpr double inflow_rate = 120;
constexpr double outflow_rate = 29;
constexpr double l2_rate = 51;
constexpr double streamed_l2_rate = 64;  // With the deep pipelines of a persistent block.
constexpr double hot_line_cycles = 6.2;  // For each request, where all blocks want the same line.
constexpr double memory_rate = 11;
constexpr double staging_rate = 43;
constexpr double early_weights = 0.47;  // How much of the load of the first stages is hidden.
constexpr double wgmma_left_cycles = 18;
constexpr double wgmma_slack = 1;
constexpr double tma_step_cycles = 56;
constexpr double persistent_step_cycles = 10;
constexpr double least_persistent_step = 330;
constexpr double least_stationary_a_tile = 150;
constexpr double persistent_tile_cycles = 400;
constexpr double multistage_step_cycles = 170;
constexpr double cp_async_issue = 1.4;
constexpr double cp_async_chunk_cycles = 0.054;
constexpr double moment_pass_cycles = 60;
constexpr double lone_warp_issue = 0.47;  // Lost by a scheduler that has no other warp to turn to.
constexpr double epilogue_issue = 0.63;
constexpr double prologue_issue = 2.2;
constexpr double resident_interference = 0.8;
constexpr double gemv_cycles_each = 0.67;
constexpr double simt_slack = 0.87;

/// Two things that overlap, but not perfectly.
double overlapped(double a, double b) { return std::cbrt(a * a * a + b * b * b); }

class GemmEstimate {
 public:
  GemmEstimate(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan, const Gpu& gpu)
      : gemm_(gemm),
        sizes_(sizes),
        plan_(plan),
        layout_(layout_of(gemm, sizes, plan)),
        gpu_(gpu),
        blocks_(real(layout_.tiles * plan.split_k)),
        waves_(std::ceil(blocks_ / gpu.multiprocessors)),
        k_steps_(real(layout_.block_k_steps)) {}

  double cycles() const {
    const double work = plan_.persistent             ? persistent_cycles(*plan_.persistent)
                        : plan_.mma == MmaKind::gemv ? gemv_cycles()
                                                     : tiled_cycles();
    return overlapped(launch_cycles + work, memory_cycles());
  }

 private:
  /// For the weights, and for whatever else is too large to stay in the L2 cache.
  double memory_cycles() const {
    constexpr double cached = 24 << 20;
    const double others = real(sizes_.batches * sizes_.rows) *
                          (real(sizes_.channel_bytes) +
                           real(sizes_.columns) * sizes_.epilogue_bytes / sizes_.vector_width);
    const double weights = real(sizes_.batches * sizes_.columns * sizes_.k_bytes());
    return (weights + std::max(others - cached, 0.0)) / (memory_rate * gpu_.multiprocessors);
  }

  double gemv_cycles() const {
    const double accumulators = plan_.tile_rows * plan_.tile_columns;
    const double instructions =
        k_steps_ * accumulators * 16 / gemm_.element_bytes() + 4 * accumulators + 100;
    return std::ceil(k_steps_ / plan_.stages) * load_latency +
           gemv_cycles_each * instructions * std::max(1.0, waves_ * plan_.consumer_threads / 128);
  }

  /// The cycles of the MMA units or of shared memory, for 32 bytes of K.
  double slice_cycles() const {
    const double area = plan_.tile_rows * plan_.tile_columns;
    if (plan_.mma == MmaKind::warpgroup) {
      const double width = plan_.swapped ? plan_.tile_rows : plan_.tile_columns;
      return area / (64 * width) * std::max(wgmma_slack * width / 2, wgmma_left_cycles + width / 4);
    }
    return (simt_slack * area / 4 + 6.0 * (plan_.tile_rows + plan_.tile_columns)) /
           gemm_.element_bytes();
  }

  /// The lines of the L2 cache that a row of a stage touches, on average.
  double lines_per_row() const {
    const auto aligned = real(std::gcd(sizes_.channel_bytes, 128));
    return 1 + std::max(0.0, std::min(real(sizes_.channel_bytes), 128.0) - aligned) / 128;
  }

  /// For a block's loads, as its multiprocessor and the L2 cache allow.
  double load_cycles() const {
    const double a_bytes = layout_.a_box_bytes * k_steps_ / layout_.a_reuse;
    double b_bytes = layout_.b_box_bytes * k_steps_;
    if (gemm_.b.is_constant() && gpu_.launches_early()) {
      b_bytes *= 1 - early_weights * std::min(1.0, plan_.stages / k_steps_) / waves_;
    }
    const double bytes = a_bytes + b_bytes;
    const double lines = bytes / plan_.row_bytes * lines_per_row();
    const double share = blocks_ / waves_ / gpu_.multiprocessors;
    return overlapped(bytes / inflow_rate, (bytes + 128 * lines) / 2 * share / l2_rate);
  }

  /// For the threads to issue a block's cp.async loads.
  double cp_async_cycles() const {
    const auto pieces = [&](const GemmOperand& operand, int rows) {
      return std::ceil(rows * 8.0 / plan_.consumer_threads) * 16 / operand.piece_bytes;
    };
    const double a = pieces(gemm_.a, plan_.tile_rows);
    const double b = pieces(gemm_.b, plan_.tile_columns);
    const double instructions = a * (sizes_.window > 1 ? 9 : 4) + b * 4 + 40;
    const double scattered = sizes_.channel_bytes < 128 || gemm_.a.piece_bytes < 16 ? 3 : 1;
    return k_steps_ *
           (cp_async_issue * instructions * std::max(1.0, plan_.consumer_threads / 128.0) +
            cp_async_chunk_cycles * a * plan_.consumer_threads * scattered);
  }

  /// For the consumers to sum the rows of A.
  double moment_cycles() const {
    if (!sizes_.has_moments || sizes_.loaded_slots > 0) return 0;
    const double passes = std::ceil(4.0 * plan_.tile_rows / plan_.consumer_threads);
    return k_steps_ * passes * moment_pass_cycles * plan_.consumer_threads / 128 /
           gemm_.element_bytes();
  }

  double loop_cycles() const { return multiplying_cycles() + moment_cycles(); }

  double multiplying_cycles() const {
    if (!plan_.patch)
      return overlapped(4 * k_steps_ * slice_cycles() + cp_async_cycles(), load_cycles());
    const double slices = real(divide_up(sizes_.channel_bytes, 32) * sizes_.window);
    return overlapped(slices * k_steps_ / real(layout_.k_steps) * slice_cycles(), load_cycles());
  }

  /// The least that a block's loop takes, however little it has to do.
  double loop_latency() const {
    const int in_flight = plan_.stages - (plan_.patch || plan_.mma != MmaKind::warpgroup ? 1 : 2);
    const double refills = std::max(0.0, k_steps_ - plan_.stages);
    return std::max(k_steps_ * (plan_.patch ? tma_step_cycles : multistage_step_cycles),
                    refills / std::max(in_flight, 1) * load_latency);
  }

  double epilogue_cycles(double issue) const {
    const double area = plan_.tile_rows * plan_.tile_columns;
    const double calls = area / sizes_.vector_width / plan_.split_k;
    return 4 * area / staging_rate + 4 * area * (plan_.split_k - 1) / plan_.split_k / cluster_rate +
           overlapped(issue * calls * sizes_.epilogue_instructions / 128,
                      calls * sizes_.epilogue_bytes / outflow_rate);
  }

  double cluster_overhead() const {
    if (plan_.split_k == 1) return 0;
    // A cluster needs room in one group of multiprocessors, of which there are 16 or 18.
    const double usable = gpu_.multiprocessors * (plan_.split_k > 2 ? 0.88 : 1);
    return cluster_cycles +
           cluster_crowding * std::log2(plan_.split_k) * std::pow(blocks_ / usable, 2);
  }

  double tiled_cycles() const {
    const double loop = loop_cycles();
    const double alone =
        load_latency + overlapped(loop, loop_latency()) +
        epilogue_cycles(epilogue_issue + lone_warp_issue * 128 / plan_.consumer_threads) +
        (plan_.has_halo() ? layout_.a_box_bytes / inflow_rate : 0);
    // Co-resident blocks hide each other's latency, but share the MMA units.
    const double busy = block_cycles + overlapped(loop, epilogue_cycles(epilogue_issue));
    const double rounds = std::ceil(waves_ / plan_.blocks_per_sm);
    const double cycles =
        std::max(alone + (waves_ - 1) * busy,
                 rounds * alone + (waves_ - rounds) * resident_interference * busy);
    const double requests = plan_.patch ? std::max(1.0, 128 / real(sizes_.channel_bytes)) : 0;
    const bool is_full = plan_.blocks_per_sm <= waves_ && 2 * blocks_ > gpu_.multiprocessors;
    return overlapped(cycles, hot_line_cycles * requests * real(layout_.row_tiles)) +
           cluster_overhead() + (gpu_.launches_early() && is_full ? late_launch_cycles : 0);
  }

  double persistent_cycles(const PersistentPlan& persistent) const {
    const double blocks = std::min<double>(blocks_, persistent.blocks);
    const double waves = std::ceil(blocks_ / blocks);
    const double a_tiles = k_steps_ / layout_.a_reuse;
    const double b_bytes = layout_.b_box_bytes * k_steps_;
    const double bytes =
        layout_.a_box_bytes * a_tiles + (persistent.stationary_weights ? 0 : b_bytes);
    const double multicast_bytes = layout_.a_box_bytes * a_tiles * (plan_.cluster_columns() - 1) +
                                   b_bytes * (plan_.cluster_rows() - 1);
    const double requested = bytes - multicast_saving * multicast_bytes;
    const double lines = requested / plan_.row_bytes * lines_per_row();
    const double share = blocks / gpu_.multiprocessors;
    const double in_flight =
        std::min(persistent.a_stages / a_tiles,
                 persistent.stationary_weights ? waves : plan_.stages / k_steps_);
    // Each scheduler has one of the prologue's four warps.
    const double prologue =
        prologue_issue * layout_.a_box_bytes / 16 / 128 * sizes_.prologue_instructions;
    const double loads = std::max({prologue * a_tiles, bytes / inflow_rate,
                                   (requested + 128 * lines) / 2 * share / streamed_l2_rate,
                                   in_flight >= waves ? 0 : 1.3 * load_latency / in_flight});
    const double slices = real(divide_up(sizes_.channel_bytes, 32) * sizes_.window);
    // The barriers and copies of a step take their time, however small its tiles are.
    const double least = persistent.stationary_weights
                             ? a_tiles * least_stationary_a_tile
                             : k_steps_ * least_persistent_step / (plan_.has_halo() ? 2 : 1);
    const double loop =
        std::max(slices * slice_cycles() + k_steps_ * persistent_step_cycles, least) +
        moment_cycles();

    const double calls = real(plan_.tile_rows * plan_.tile_columns) / sizes_.vector_width;
    const double instructions = calls * sizes_.epilogue_instructions / 128;
    const double stores = calls * sizes_.epilogue_bytes / outflow_rate * sizes_.vector_width /
                          vector_width_of(sizes_, plan_);
    const double lone_epilogue = overlapped(
        instructions * (epilogue_issue + lone_warp_issue * 128 / plan_.consumer_threads), stores);
    const double busy =
        std::max(overlapped(loop, overlapped(instructions * epilogue_issue, stores)),
                 (persistent_tile_cycles + loop + lone_epilogue) / persistent.consumer_groups);
    const double first_weights =
        persistent.stationary_weights ? (1 - early_weights) * b_bytes / l2_rate : 0;
    const bool is_full = plan_.blocks_per_sm == 1 && 2 * blocks > gpu_.multiprocessors;
    return load_latency + prologue + first_weights + overlapped(loop, loads) +
           persistent_tile_cycles + lone_epilogue + (waves - 1) * overlapped(busy, loads) +
           (persistent.multicast != Multicast::none ? multicast_cycles : 0) +
           (is_full ? late_launch_cycles : 0);
  }

  const Gemm& gemm_;
  const GemmSizes& sizes_;
  const GemmPlan& plan_;
  GemmLayout layout_;
  const Gpu& gpu_;
  double blocks_;
  double waves_;  ///< The blocks of the busiest multiprocessor.
  double k_steps_;
};

/// From 0 to 1. Where the estimate is wrong about a plan, it is wrong about those like it.
double likeness(const GemmPlan& a, const GemmPlan& b) {
  const auto ratio = [](double x, double y) { return std::min(x, y) / std::max(x, y); };
  if (a.persistent.has_value() != b.persistent.has_value()) return 0;
  if (a.persistent && b.persistent) {
    return (a.multicast() == b.multicast() ? 1 : 0.9) *
           std::sqrt(ratio(a.tile_rows, b.tile_rows) * ratio(a.tile_columns, b.tile_columns) *
                     ratio(a.consumer_threads, b.consumer_threads) *
                     ratio(a.persistent->consumer_groups, b.persistent->consumer_groups));
  }
  const auto kind = [](const GemmPlan& plan) {
    return std::tuple(plan.mma, plan.patch.has_value(), plan.uses_tma(), plan.has_halo());
  };
  return (kind(a) == kind(b) ? 1 : 0.3) * (a.swapped == b.swapped ? 1 : 0.7) *
         ratio(a.tile_rows, b.tile_rows) * ratio(a.tile_columns, b.tile_columns) *
         ratio(a.split_k, b.split_k) * ratio(a.blocks_per_sm + 1, b.blocks_per_sm + 1) *
         std::sqrt(ratio(a.consumer_threads, b.consumer_threads) * ratio(a.teams(), b.teams()));
}

}  // namespace

double estimate_cycles(const Gemm& gemm, const GemmSizes& sizes, const GemmPlan& plan,
                       const Gpu& gpu) {
  if (plan.mma == MmaKind::warp) return estimate_warp_cycles(gemm, sizes, plan, gpu);
  return GemmEstimate(gemm, sizes, plan, gpu).cycles();
}

std::vector<GemmPlan> likeliest_plans(const Gemm& gemm, const GemmSizes& sizes, const Gpu& gpu,
                                      int count) {
  struct Candidate {
    GemmPlan plan;
    double cycles;
    double redundancy = 0;
    bool is_other_kind = true;
    double score() const { return cycles * (1 + 0.4 * redundancy) * (is_other_kind ? 1 : 1.3); }
  };
  std::vector<Candidate> candidates;
  for (GemmPlan& plan : possible_plans(gemm, sizes, gpu)) {
    const double cycles = estimate_cycles(gemm, sizes, plan, gpu);
    candidates.push_back({std::move(plan), cycles});
  }
  // Over several waves of long loops, nothing comes close to a persistent plan with wide tiles.
  const auto is_unfit = [&](const Candidate& each) {
    return !each.plan.persistent ||
           (each.plan.tile_columns <= 64 && sizes.columns >= 512 && sizes.k_bytes() > 1024);
  };
  if (sizes.is_large(gpu) && sizes.rows * sizes.columns > gpu.multiprocessors * 128 * 256 &&
      !std::ranges::all_of(candidates, is_unfit)) {
    std::erase_if(candidates, is_unfit);
  }
  std::vector<GemmPlan> chosen;
  while (std::ssize(chosen) < count && !candidates.empty()) {
    const auto best = std::ranges::min_element(candidates, {}, &Candidate::score);
    chosen.push_back(std::move(best->plan));
    candidates.erase(best);
    for (Candidate& candidate : candidates) {
      candidate.redundancy =
          std::max(candidate.redundancy, likeness(candidate.plan, chosen.back()));
      // The estimate is least sure between persistent plans and the others.
      candidate.is_other_kind =
          candidate.plan.persistent.has_value() != chosen.back().persistent.has_value() ||
          (!gpu.has_tensor_cores && candidate.plan.mma != chosen.back().mma);
    }
  }
  return chosen;
}

}  // namespace quench::cuda
