// Guesses how long a plan takes, so that only a few need to be compiled and timed.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/codegen/product_plan.h"

namespace quench::cuda {
namespace {

using Core = ProductPlan::Core;

// Fitted to bench/kernels on Hopper. Times are in clock cycles, and rates in bytes for each cycle
// and multiprocessor.
constexpr double launch_cycles = 670;
constexpr double late_launch_cycles = 490;  // If the next kernel finds no room beside this one.
constexpr double block_cycles = 94;
constexpr double load_latency = 1100;
constexpr double cluster_cycles = 1200;
constexpr double cluster_crowding = 590;
constexpr double cluster_rate = 8.1;
constexpr double inflow_rate = 120;
constexpr double outflow_rate = 29;
constexpr double l2_rate = 51;
constexpr double hot_line_cycles = 6.2;  // For each request, where all blocks want the same line.
constexpr double memory_rate = 11;
constexpr double staging_rate = 43;
constexpr double early_weights = 0.47;  // How much of the load of the first stages is hidden.
constexpr double wgmma_left_cycles = 18;
constexpr double wgmma_slack = 1;
constexpr double boxed_step_cycles = 56;
constexpr double streamed_step_cycles = 10;
constexpr double least_streamed_step = 330;
constexpr double least_kept_chunk = 150;
constexpr double streamed_tile_cycles = 400;
constexpr double gathered_step_cycles = 170;
constexpr double gather_issue = 1.4;
constexpr double gather_chunk_cycles = 0.054;
constexpr double moment_pass_cycles = 60;
constexpr double lone_warp_issue = 0.47;  // Lost by a scheduler that has no other warp to turn to.
constexpr double epilogue_issue = 0.63;
constexpr double resident_interference = 0.8;
constexpr double thin_cycles_each = 0.67;
constexpr double scalar_slack = 0.87;

double real(int64_t count) { return static_cast<double>(count); }

/// Two things that overlap, but not perfectly.
double overlapped(double a, double b) { return std::cbrt(a * a * a + b * b * b); }

class Estimate {
 public:
  Estimate(const Product& product, const ProductSizes& sizes, const ProductPlan& plan,
           const Gpu& gpu)
      : product_(product),
        sizes_(sizes),
        plan_(plan),
        layout_(layout_of(product, sizes, plan)),
        gpu_(gpu),
        blocks_(real(layout_.tiles * plan.splits)),
        turns_(std::ceil(blocks_ / gpu.multiprocessors)),
        steps_(real(layout_.block_steps)) {}

  double cycles() const {
    const double work = plan_.streaming            ? streamed_cycles(*plan_.streaming)
                        : plan_.core == Core::thin ? thin_cycles()
                                                   : tiled_cycles();
    return overlapped(launch_cycles + work, memory_cycles());
  }

 private:
  /// For the weights, and for whatever else is too large to stay in the L2 cache.
  double memory_cycles() const {
    constexpr double cached = 24 << 20;
    const double others =
        real(sizes_.batches * sizes_.rows) *
        (real(sizes_.channel_bytes) + real(sizes_.columns) * sizes_.epilogue_bytes / sizes_.lanes);
    const double weights = real(sizes_.batches * sizes_.columns * sizes_.depth_bytes());
    return (weights + std::max(others - cached, 0.0)) / (memory_rate * gpu_.multiprocessors);
  }

  double thin_cycles() const {
    const double sums = plan_.tile_rows * plan_.tile_columns;
    const double instructions = steps_ * sums * 16 / product_.element_bytes() + 4 * sums + 100;
    return std::ceil(steps_ / plan_.stages) * load_latency +
           thin_cycles_each * instructions * std::max(1.0, turns_ * plan_.workers / 128);
  }

  /// Of the multiplier or of shared memory, for 32 bytes of depth.
  double slice_cycles() const {
    const double area = plan_.tile_rows * plan_.tile_columns;
    if (plan_.core == Core::warpgroup) {
      const double width = plan_.swapped ? plan_.tile_rows : plan_.tile_columns;
      return area / (64 * width) * std::max(wgmma_slack * width / 2, wgmma_left_cycles + width / 4);
    }
    if (plan_.core == Core::scalar) {
      return (scalar_slack * area / 4 + 6.0 * (plan_.tile_rows + plan_.tile_columns)) /
             product_.element_bytes();
    }
    const auto [height, width] = warp_tile(plan_);
    const double warps = plan_.workers / 32.0;
    return overlapped(area / 80 * std::max(1.0, 4 / warps), warps * (height + width) / 4);
  }

  /// The lines of the L2 cache that a row of a stage touches, on average.
  double lines_per_row() const {
    const auto aligned = real(std::gcd(sizes_.channel_bytes, 128));
    return 1 + std::max(0.0, std::min(real(sizes_.channel_bytes), 128.0) - aligned) / 128;
  }

  /// For a block's loads, as its multiprocessor and the L2 cache allow.
  double load_cycles() const {
    const double a_bytes = layout_.a_box_bytes * steps_ / layout_.reuse;
    double b_bytes = layout_.b_box_bytes * steps_;
    if (product_.b.is_constant() && gpu_.launches_early()) {
      b_bytes *= 1 - early_weights * std::min(1.0, plan_.stages / steps_) / turns_;
    }
    const double bytes = a_bytes + b_bytes;
    const double lines = bytes / plan_.row_bytes * lines_per_row();
    const double share = blocks_ / turns_ / gpu_.multiprocessors;
    return overlapped(bytes / inflow_rate, (bytes + 128 * lines) / 2 * share / l2_rate);
  }

  /// For the workers to start a block's loads.
  double gather_cycles() const {
    const auto pieces = [&](const ProductOperand& operand, int rows) {
      return std::ceil(rows * 8.0 / plan_.workers) * 16 / operand.piece_bytes;
    };
    const double a = pieces(product_.a, plan_.tile_rows);
    const double b = pieces(product_.b, plan_.tile_columns);
    const double instructions = a * (sizes_.window > 1 ? 9 : 4) + b * 4 + 40;
    const double scattered = sizes_.channel_bytes < 128 || product_.a.piece_bytes < 16 ? 3 : 1;
    return steps_ * (gather_issue * instructions * std::max(1.0, plan_.workers / 128.0) +
                     gather_chunk_cycles * a * plan_.workers * scattered);
  }

  /// For the workers to sum the rows of A.
  double moment_cycles() const {
    if (!sizes_.has_moments) return 0;
    const double passes = std::ceil(4.0 * plan_.tile_rows / plan_.workers);
    return steps_ * passes * moment_pass_cycles * plan_.workers / 128 / product_.element_bytes();
  }

  double loop_cycles() const { return multiplying_cycles() + moment_cycles(); }

  double multiplying_cycles() const {
    if (!plan_.patch)
      return overlapped(4 * steps_ * slice_cycles() + gather_cycles(), load_cycles());
    const double slices = real(divide_up(sizes_.channel_bytes, 32) * sizes_.window);
    return overlapped(slices * steps_ / real(layout_.steps) * slice_cycles(), load_cycles());
  }

  /// The least that a block's loop takes, however little it has to do.
  double loop_latency() const {
    const int in_flight = plan_.stages - (plan_.patch || plan_.core != Core::warpgroup ? 1 : 2);
    const double refills = std::max(0.0, steps_ - plan_.stages);
    return std::max(steps_ * (plan_.patch ? boxed_step_cycles : gathered_step_cycles),
                    refills / std::max(in_flight, 1) * load_latency);
  }

  double epilogue_cycles(double issue) const {
    const double area = plan_.tile_rows * plan_.tile_columns;
    const double calls = area / sizes_.lanes / plan_.splits;
    return 4 * area / staging_rate + 4 * area * (plan_.splits - 1) / plan_.splits / cluster_rate +
           overlapped(issue * calls * sizes_.epilogue_instructions / 128,
                      calls * sizes_.epilogue_bytes / outflow_rate);
  }

  double cluster_overhead() const {
    if (plan_.splits == 1) return 0;
    // A cluster needs room in one group of multiprocessors, of which there are 16 or 18.
    const double usable = gpu_.multiprocessors * (plan_.splits > 2 ? 0.88 : 1);
    return cluster_cycles +
           cluster_crowding * std::log2(plan_.splits) * std::pow(blocks_ / usable, 2);
  }

  double tiled_cycles() const {
    const double loop = loop_cycles();
    const double alone = load_latency + overlapped(loop, loop_latency()) +
                         epilogue_cycles(epilogue_issue + lone_warp_issue * 128 / plan_.workers) +
                         (plan_.has_halo() ? layout_.a_box_bytes / inflow_rate : 0);
    // Residents hide each other's waits, but take turns at the multiplier.
    const double busy = block_cycles + overlapped(loop, epilogue_cycles(epilogue_issue));
    const double rounds = std::ceil(turns_ / plan_.residents);
    const double cycles =
        std::max(alone + (turns_ - 1) * busy,
                 rounds * alone + (turns_ - rounds) * resident_interference * busy);
    const double requests = plan_.patch ? std::max(1.0, 128 / real(sizes_.channel_bytes)) : 0;
    const bool is_full = plan_.residents <= turns_ && 2 * blocks_ > gpu_.multiprocessors;
    return overlapped(cycles, hot_line_cycles * requests * real(layout_.row_tiles)) +
           cluster_overhead() + (gpu_.launches_early() && is_full ? late_launch_cycles : 0);
  }

  double streamed_cycles(const Streaming& streaming) const {
    const double blocks = std::min<double>(blocks_, streaming.blocks);
    const double turns = std::ceil(blocks_ / blocks);
    const double chunks = steps_ / layout_.reuse;
    const double b_bytes = layout_.b_box_bytes * steps_;
    const double bytes = layout_.a_box_bytes * chunks + (streaming.keeps_weights ? 0 : b_bytes);
    const double lines = bytes / plan_.row_bytes * lines_per_row();
    const double share = blocks / gpu_.multiprocessors;
    const double in_flight = std::min(streaming.a_stages / chunks,
                                      streaming.keeps_weights ? turns : plan_.stages / steps_);
    const double loads = std::max({bytes / inflow_rate, (bytes + 128 * lines) / 2 * share / l2_rate,
                                   in_flight >= turns ? 0 : 1.3 * load_latency / in_flight});
    const double slices = real(divide_up(sizes_.channel_bytes, 32) * sizes_.window);
    // The barriers and copies of a step take their time, however small its tiles are.
    const double least = streaming.keeps_weights
                             ? chunks * least_kept_chunk
                             : steps_ * least_streamed_step / (plan_.has_halo() ? 2 : 1);
    const double loop =
        std::max(slices * slice_cycles() + steps_ * streamed_step_cycles, least) + moment_cycles();

    const double calls = real(plan_.tile_rows * plan_.tile_columns) / sizes_.lanes;
    const double instructions = calls * sizes_.epilogue_instructions / 128;
    const double stores =
        calls * sizes_.epilogue_bytes / outflow_rate * sizes_.lanes / lanes_of(sizes_, plan_);
    const double lone_epilogue =
        overlapped(instructions * (epilogue_issue + lone_warp_issue * 128 / plan_.workers), stores);
    const double busy =
        std::max(overlapped(loop, overlapped(instructions * epilogue_issue, stores)),
                 (streamed_tile_cycles + loop + lone_epilogue) / streaming.teams);
    const double first_weights =
        streaming.keeps_weights ? (1 - early_weights) * b_bytes / l2_rate : 0;
    const bool is_full = plan_.residents == 1 && 2 * blocks > gpu_.multiprocessors;
    return load_latency + first_weights + overlapped(loop, loads) + streamed_tile_cycles +
           lone_epilogue + (turns - 1) * overlapped(busy, loads) +
           (is_full ? late_launch_cycles : 0);
  }

  const Product& product_;
  const ProductSizes& sizes_;
  const ProductPlan& plan_;
  ProductLayout layout_;
  const Gpu& gpu_;
  double blocks_;
  double turns_;  ///< The blocks of the busiest multiprocessor.
  double steps_;
};

/// From 0 to 1. Where the estimate is wrong about a plan, it is wrong about those like it.
double likeness(const ProductPlan& a, const ProductPlan& b) {
  const auto ratio = [](double x, double y) { return std::min(x, y) / std::max(x, y); };
  if (a.streaming.has_value() != b.streaming.has_value()) return 0;
  if (a.streaming && b.streaming) {
    return std::sqrt(ratio(a.tile_rows, b.tile_rows) * ratio(a.tile_columns, b.tile_columns) *
                     ratio(a.workers, b.workers) * ratio(a.streaming->teams, b.streaming->teams));
  }
  const auto kind = [](const ProductPlan& plan) {
    return std::tuple(plan.core, plan.patch.has_value(), plan.has_halo());
  };
  return (kind(a) == kind(b) ? 1 : 0.3) * (a.swapped == b.swapped ? 1 : 0.7) *
         ratio(a.tile_rows, b.tile_rows) * ratio(a.tile_columns, b.tile_columns) *
         ratio(a.splits, b.splits) * ratio(a.residents + 1, b.residents + 1) *
         std::sqrt(ratio(a.workers, b.workers));
}

}  // namespace

double estimate_cycles(const Product& product, const ProductSizes& sizes, const ProductPlan& plan,
                       const Gpu& gpu) {
  return Estimate(product, sizes, plan, gpu).cycles();
}

std::vector<ProductPlan> likeliest_plans(const Product& product, const ProductSizes& sizes,
                                         const Gpu& gpu, int count) {
  struct Candidate {
    ProductPlan plan;
    double cycles;
    double redundancy = 0;
    bool is_its_turn = true;
    double score() const { return cycles * (1 + 0.4 * redundancy) * (is_its_turn ? 1 : 1.3); }
  };
  std::vector<Candidate> candidates;
  for (ProductPlan& plan : possible_plans(product, sizes, gpu)) {
    const double cycles = estimate_cycles(product, sizes, plan, gpu);
    candidates.push_back({std::move(plan), cycles});
  }
  std::vector<ProductPlan> chosen;
  while (std::ssize(chosen) < count && !candidates.empty()) {
    const auto best = std::ranges::min_element(candidates, {}, &Candidate::score);
    chosen.push_back(std::move(best->plan));
    candidates.erase(best);
    for (Candidate& candidate : candidates) {
      candidate.redundancy =
          std::max(candidate.redundancy, likeness(candidate.plan, chosen.back()));
      // The estimate is least sure between streamed plans and the others.
      candidate.is_its_turn =
          candidate.plan.streaming.has_value() != chosen.back().streaming.has_value();
    }
  }
  return chosen;
}

}  // namespace quench::cuda
