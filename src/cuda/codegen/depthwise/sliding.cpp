// Chooses each thread's work for kernels/depthwise_sliding.cuh.

#include <algorithm>
#include <cmath>

#include "cuda/codegen/depthwise/depthwise.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

constexpr int sliding_threads = 128;
/// With fewer for each multiprocessor, nothing hides the latency of a thread's many lines.
constexpr int64_t least_sliding_threads = 128;

/// A thread's results: `lines` of `strip` pixels of `vector_width` channels.
struct SlidingPlan {
  int vector_width = 2;
  int strip = 1;
  int lines = 1;
  int lines_ahead = 1;
};

class SlidingPlanner {
 public:
  explicit SlidingPlanner(const Depthwise& depthwise)
      : depthwise_(depthwise),
        request_(depthwise.request),
        down_(depthwise.down),
        across_(depthwise.across) {
    for (const Instruction& step : request_.region.body.code) {
      if (step.kind == Instruction::Kind::apply) epilogue_cost_ += op_cost(step.scalar);
      if (step.kind == Instruction::Kind::load) ++epilogue_loads_;
    }
  }

  std::vector<KernelTactic> tactics(int count) const {
    std::vector<SlidingPlan> plans;
    for (const int vector_width : {2, 4}) {
      for (const int strip : {1, 2, 4, 7}) add_best(plans, {vector_width, strip});
    }
    std::ranges::stable_sort(plans, {}, [&](const SlidingPlan& plan) { return cycles(plan); });
    plans.resize(std::min<size_t>(plans.size(), count));
    std::vector<KernelTactic> tactics;
    for (const SlidingPlan& plan : plans) tactics.push_back(write(plan));
    return tactics;
  }

 private:
  int open_lines() const { return static_cast<int>(divide_up(down_.window, down_.stride)); }
  int unrolled_lines() const { return open_lines() * down_.stride; }

  /// The plan with the best number of lines, and of loads in flight.
  void add_best(std::vector<SlidingPlan>& plans, SlidingPlan plan) const {
    const int64_t height = typical(request_, down_.size);
    std::vector<SlidingPlan> fitting;
    for (plan.lines = 2; plan.lines <= std::min<int64_t>(height, 32); ++plan.lines) {
      if (plan.lines != divide_up(height, divide_up(height, plan.lines))) continue;
      for (plan.lines_ahead = 1; plan.lines_ahead <= 4; ++plan.lines_ahead) {
        if (fits(plan)) fitting.push_back(plan);
      }
    }
    if (fitting.empty()) return;
    plans.push_back(
        std::ranges::min(fitting, {}, [&](const SlidingPlan& each) { return cycles(each); }));
  }

  bool fits(const SlidingPlan& plan) const {
    constexpr int most_unrolled_instructions = 4000;
    return unrolled_lines() % plan.lines_ahead == 0 && registers(plan) <= 248 &&
           plan.vector_width * depthwise_.element_bytes <= depthwise_.piece_bytes &&
           exact_div(depthwise_.task.w.offset, plan.vector_width) &&
           open_lines() * line_instructions(plan) <= most_unrolled_instructions &&
           typical(request_, threads(plan)) >= least_sliding_threads * request_.gpu.multiprocessors;
  }

  int registers(const SlidingPlan& plan) const {
    const int inputs = across_.span(plan.strip);
    const int floats = depthwise_.taps() + open_lines() * plan.strip + inputs + epilogue_loads_;
    const int ahead = plan.lines_ahead * inputs * depthwise_.element_bytes;
    return floats * plan.vector_width + ahead * plan.vector_width / 4 + 28;
  }

  int blocks_per_sm(const SlidingPlan& plan) const {
    return 65536 / sliding_threads / static_cast<int>(divide_up(registers(plan), 8) * 8);
  }

  Expr threads(const SlidingPlan& plan) const {
    return depthwise_.images.size * ceil_div(down_.size, plan.lines) *
           ceil_div(across_.size, plan.strip) * (depthwise_.channels / plan.vector_width);
  }

  /// For loading and converting an input line. Fitted to races, in which a load costs as much as 8.
  double load_instructions(const SlidingPlan& plan) const {
    return 12 + across_.span(plan.strip) * (8 + 1.5 * plan.vector_width);
  }

  /// For all the work of a line of results.
  double line_instructions(const SlidingPlan& plan) const {
    return down_.stride * load_instructions(plan) + 6 +
           plan.strip * (2 + plan.vector_width * (depthwise_.taps() + epilogue_cost_));
  }

  /// A guess, from the instructions and bytes of the busiest multiprocessor.
  double cycles(const SlidingPlan& plan) const {
    constexpr double latency = 700;
    const double blocks = real(divide_up(typical(request_, threads(plan)),
                                         int64_t{sliding_threads} * request_.gpu.multiprocessors));
    const double resident = std::min(real(blocks_per_sm(plan)), blocks);
    const int halo = down_.span(plan.lines) - plan.lines * down_.stride;
    const int wasted = down_.window <= 3 ? depthwise_.taps() * plan.strip * plan.vector_width : 0;
    const double instructions = 200 + depthwise_.taps() * (1 + plan.vector_width) +
                                plan.lines * line_instructions(plan) +
                                halo * (load_instructions(plan) + wasted);
    const double waits = latency * (1 + real(down_.span(plan.lines)) / plan.lines_ahead);
    const double alone = std::hypot(instructions, waits);
    // Neighbouring strips share their pixels in the L1 cache, but the halo's lines are read again.
    const double bytes = sliding_threads * plan.vector_width * depthwise_.element_bytes *
                         plan.strip * (down_.span(plan.lines) * across_.stride + plan.lines);
    constexpr double bytes_per_cycle = 40;
    return std::hypot(blocks * instructions, blocks * bytes / bytes_per_cycle,
                      std::ceil(blocks / resident) * alone);
  }

  KernelTactic write(const SlidingPlan& plan) const {
    KernelWriter writer =
        depthwise_.writer(sliding_threads, plan.vector_width, plan.strip, plan.lines);
    writer.include("depthwise_sliding.cuh");
    writer.add_size("pixel_pitch", across_.pitch);
    writer.add_constant("lines_ahead", plan.lines_ahead);
    writer.add_constant("has_whole_strips", exact_div(across_.size, plan.strip) ? 1 : 0);
    Kernel kernel = writer.finish("SlidingDepthwise<Problem>(problem).run();", sliding_threads,
                                  blocks_per_sm(plan));
    kernel.grid[0] = ceil_div(threads(plan), sliding_threads);
    kernel.is_reversible = true;
    return {fmt::format("depthwise sliding {}x{}x{} ahead={}", plan.lines, plan.strip,
                        plan.vector_width, plan.lines_ahead),
            {std::move(kernel)}};
  }

  const Depthwise& depthwise_;
  const TacticRequest& request_;
  const SpatialAxis& down_;
  const SpatialAxis& across_;
  int epilogue_cost_ = 1;  ///< For each element.
  int epilogue_loads_ = 0;
};

}  // namespace

std::vector<KernelTactic> sliding_depthwise_tactics(const Depthwise& depthwise, int count) {
  return SlidingPlanner(depthwise).tactics(count);
}

}  // namespace quench::cuda
