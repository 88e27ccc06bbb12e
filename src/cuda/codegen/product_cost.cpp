// Guesses how long a plan takes, so that only a few need to be compiled and timed.

#include <algorithm>
#include <cmath>

#include "cuda/codegen/product_plan.h"

namespace quench::cuda {
namespace {

using Core = ProductPlan::Core;

// In clock cycles, and bytes for each cycle and multiprocessor, as measured on an H100.
constexpr double launch_cycles = 2200;
constexpr double load_latency = 1000;
constexpr double cluster_cycles = 900;
constexpr double lone_l2_rate = 56;  // While few others are loading.
constexpr double shared_l2_rate = 34;
constexpr double memory_rate = 12;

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

  double cycles() const { return plan_.core == Core::thin ? thin_cycles() : tiled_cycles(); }

 private:
  static double real(int64_t count) { return static_cast<double>(count); }
  /// Two things that overlap, but not perfectly.
  static double overlapped(double a, double b) { return std::cbrt(a * a * a + b * b * b); }

  double l2_rate() const {
    return std::min(lone_l2_rate, shared_l2_rate * gpu_.multiprocessors * turns_ / blocks_);
  }

  /// For all that the kernel must read and write once.
  double memory_cycles() const {
    const double bytes = real(sizes_.columns * sizes_.depth_bytes()) +
                         real(sizes_.rows * sizes_.channel_bytes) +
                         real(sizes_.rows * sizes_.columns) * sizes_.epilogue_bytes / sizes_.lanes;
    return real(sizes_.batches) * bytes / (memory_rate * gpu_.multiprocessors);
  }

  double thin_cycles() const {
    const double sums = plan_.tile_rows * plan_.tile_columns;
    const double elements = 16.0 / product_.element_bytes();
    const double instructions = steps_ * sums * elements + 4 * sums + 100;
    const double bytes = real(sizes_.depth_bytes() * (plan_.tile_rows + plan_.tile_columns));
    return launch_cycles + 0.6 * memory_cycles() + std::ceil(steps_ / plan_.stages) * load_latency +
           turns_ * (instructions * plan_.workers / 128 + 0.3 * bytes / l2_rate());
  }

  /// Of the multiplier or of shared memory, for 32 bytes of depth.
  double slice_cycles() const {
    const double area = plan_.tile_rows * plan_.tile_columns;
    if (plan_.core == Core::warpgroup) {
      const double width = plan_.swapped ? plan_.tile_rows : plan_.tile_columns;
      return area / (64 * width) * std::max(width / 2, 18 + width / 4);
    }
    const double edges = 16.0 * (plan_.tile_rows + plan_.tile_columns);
    if (plan_.core == Core::scalar) return (area / 4 + edges / 16) / product_.element_bytes();
    const auto [height, width] = warp_tile(plan_);
    const double warps = plan_.workers / 32.0;
    return overlapped(area / 80 * std::max(1.0, 4 / warps), warps * (height + width) / 4);
  }

  /// Of each worker at each step, to load an operand.
  double gather_instructions(const ProductOperand& operand, int rows, double each) const {
    return std::ceil(rows * 8.0 / plan_.workers) * each * 16 / operand.piece_bytes;
  }

  double loop_cycles() const {
    const double slices = plan_.patch ? real(divide_up(sizes_.channel_bytes, 32) * sizes_.window) *
                                            steps_ / real(layout_.steps)
                                      : 4 * steps_;
    const double multiplying = slices * slice_cycles();
    double a_bytes = layout_.a_box_bytes * steps_ / layout_.reuse;
    double b_bytes = layout_.b_box_bytes * steps_;
    if (product_.b.is_constant() && gpu_.launches_early()) {
      b_bytes *= 1 - 0.7 * std::min(1.0, plan_.stages / steps_) / turns_;
    }
    if (plan_.patch) {
      const double rows = (a_bytes + b_bytes) / plan_.row_bytes;
      return overlapped(multiplying, std::max((a_bytes + b_bytes) / l2_rate(), 1.5 * rows));
    }
    if (sizes_.window > 1) a_bytes *= 0.6;
    const double instructions =
        gather_instructions(product_.a, plan_.tile_rows, sizes_.window > 1 ? 9 : 4) +
        gather_instructions(product_.b, plan_.tile_columns, 4) + 40;
    const double issuing = steps_ * instructions * std::max(1.0, plan_.workers / 128.0);
    return overlapped(multiplying + 0.5 * issuing, (a_bytes + b_bytes) / l2_rate());
  }

  /// The least that a block's loop takes, however little it has to do.
  double loop_latency() const {
    const int in_flight = plan_.stages - (plan_.patch || plan_.core != Core::warpgroup ? 1 : 2);
    const double refills = std::max(0.0, steps_ - plan_.stages);
    return std::max(steps_ * (plan_.patch ? 90 : 200),
                    refills * load_latency / std::max(in_flight, 1));
  }

  double epilogue_cycles() const {
    const double area = plan_.tile_rows * plan_.tile_columns;
    const double calls = area / sizes_.lanes / plan_.splits;
    const double issuing = calls * sizes_.epilogue_instructions / 128;
    return area / (plan_.splits > 1 ? 6 : 24) +
           overlapped(issuing * (plan_.workers < 256 ? 1.6 : 1.2),
                      calls * sizes_.epilogue_bytes / l2_rate());
  }

  double tiled_cycles() const {
    const double loop = loop_cycles();
    const double epilogue = epilogue_cycles();
    const double alone = load_latency + overlapped(loop, loop_latency()) + epilogue +
                         (plan_.splits > 1 ? cluster_cycles + 40 * plan_.splits : 0) +
                         (plan_.has_halo() ? layout_.a_box_bytes / l2_rate() : 0);
    // Residents hide each other's waits, but take turns at the multiplier.
    const double busy = overlapped(loop, epilogue);
    const double rounds = std::ceil(turns_ / plan_.residents);
    double cycles =
        std::max(alone + (turns_ - 1) * busy, rounds * alone + (turns_ - rounds) * 0.4 * busy);
    // A cluster needs its multiprocessors in one group of 16 or 18.
    if (plan_.splits > 2 && blocks_ > 0.88 * gpu_.multiprocessors * turns_) cycles += busy;
    // Without room beside it, the next kernel starts late and with no weights.
    if (gpu_.launches_early() && plan_.residents == 1 && 2 * blocks_ > gpu_.multiprocessors) {
      cycles += load_latency;
    }
    return launch_cycles + overlapped(cycles, memory_cycles());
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
    double score() const { return cycles * (1 + 0.4 * redundancy); }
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
    }
  }
  return chosen;
}

}  // namespace quench::cuda
