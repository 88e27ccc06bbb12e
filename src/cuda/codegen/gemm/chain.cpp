// Lists the ways in which kernels/gemm_chain.cuh can compute two GEMMs.

#include "cuda/codegen/gemm/chain.h"

#include <algorithm>
#include <cmath>

#include "cuda/codegen/gemm/prologue.h"
#include "cuda/codegen/gemm/statistics.h"
#include "cuda/codegen/gemm/tma.h"

namespace quench::cuda {
namespace {

/// Beside the accumulators, for each of the two epilogues.
constexpr int chain_epilogue_registers = 20;
/// Every tile of rows reads all the weights, so with more the L2 cache is slower than two kernels.
constexpr int64_t most_weight_bytes = 1200 << 10;

/// The widths of tile that divide the columns. One that is not all of them is a multiple of `unit`.
std::vector<int> dividing_widths(int64_t columns, int widest, int unit) {
  std::vector<int> widths;
  for (int width = 8; width <= widest; width += 8) {
    if (width == columns || (columns % width == 0 && width % unit == 0)) widths.push_back(width);
  }
  return widths;
}

class ChainSearch {
 public:
  ChainSearch(const GemmChain& chain, const Gpu& gpu)
      : chain_(chain),
        gpu_(gpu),
        fold_(static_cast<int>(chain.first_sizes.columns * 2 / chain.second_sizes.channel_bytes)) {}

  std::vector<ChainPlan> run() {
    const GemmSizes& sizes = chain_.first_sizes;
    for (const auto& [groups, slabs] : {std::pair(2, 1), {3, 1}, {4, 1}, {2, 2}}) {
      const int rows = 64 * groups * slabs;
      for (const auto& patch : {std::optional(plain_patch(chain_.first, sizes, rows)),
                                halo_patch(chain_.first, sizes, 64, groups * slabs)}) {
        if (!patch) continue;
        for (const int first : dividing_widths(sizes.columns, 256 / slabs, 64 * fold_)) {
          for (const int second : dividing_widths(chain_.second_sizes.columns, 256 / slabs, 32)) {
            add_variants({{MmaKind::warpgroup, rows, first, 128 * groups, false, patch},
                          {MmaKind::warpgroup, rows, second, 128 * groups, false, Patch{{rows}}}});
          }
        }
      }
    }
    std::ranges::stable_sort(plans_, {}, &std::pair<double, ChainPlan>::first);
    std::vector<ChainPlan> plans;
    for (auto& [cycles, plan] : plans_) plans.push_back(std::move(plan));
    return plans;
  }

 private:
  int first_tiles(const ChainPlan& plan) const {
    return static_cast<int>(chain_.first_sizes.columns / plan.first.tile_columns);
  }
  int second_tiles(const ChainPlan& plan) const {
    return static_cast<int>(chain_.second_sizes.columns / plan.second.tile_columns);
  }
  bool accumulates(const ChainPlan& plan) const {
    return first_tiles(plan) > 1 && second_tiles(plan) == 1;
  }
  GemmLayout first_layout(const ChainPlan& plan) const {
    return layout_of(chain_.first, chain_.first_sizes, plan.first);
  }
  GemmLayout second_layout(const ChainPlan& plan) const {
    return layout_of(chain_.second, chain_.second_sizes, plan.second);
  }

  void add_variants(ChainPlan plan) {
    if (!chain_.first_sizes.has_moments) {
      plan.first.row_bytes = power_of_two_for(chain_.first_sizes.channel_bytes, 32, 128);
    }
    PersistentPlan persistent = {.blocks = gpu_.multiprocessors, .reallocates_registers = true};
    plan.second.persistent = persistent;
    const GemmLayout second = second_layout(plan);
    if (accumulates(plan)) {
      persistent.reserved_registers =
          second.accumulator_registers + (chain_.second_sizes.has_moments ? 12 : 4);
    }
    for (const bool stationary_weights : {true, false}) {
      persistent.stationary_weights = stationary_weights;
      plan.first.persistent = persistent;
      const GemmLayout first = first_layout(plan);
      if (suits_statistics(chain_.first_sizes, plan.first) &&
          suits_statistics(chain_.second_sizes, plan.second) &&
          has_registers(first, chain_.first_sizes, plan.first) &&
          has_registers(second, chain_.second_sizes, plan.second) &&
          fit_stages(plan, persistent, first, second)) {
        plans_.emplace_back(cycles(plan), plan);
        return;
      }
    }
  }

  /// ptxas also wants the registers of any one wgmma within the count that the block starts with.
  static bool has_registers(const GemmLayout& layout, const GemmSizes& sizes,
                            const GemmPlan& plan) {
    return layout.spare_registers >= chain_epilogue_registers + sizes.constant_registers / 2 &&
           plan.tile_columns / 2 + 32 <= 65536 / plan.threads() / 8 * 8;
  }

  /// Gives A as many stages as fit, up to four tiles of rows, and streamed weights a few.
  bool fit_stages(ChainPlan& plan, PersistentPlan persistent, const GemmLayout& first,
                  const GemmLayout& second) const {
    const auto a_tiles = static_cast<int>(first.k_steps / first.a_reuse);
    const int64_t between_steps = second.k_steps / (accumulates(plan) ? first_tiles(plan) : 1);
    // Each stage starts where the swizzle of 128 bytes does.
    const auto aligned = [](int64_t bytes) { return divide_up(bytes, 1024) * 1024; };
    plan.weights_stage_bytes =
        static_cast<int>(aligned(std::max(first.b_stage_bytes, second.b_stage_bytes)));
    const int64_t first_weights = first_tiles(plan) * first.k_steps * first.b_stage_bytes;
    if (persistent.stationary_weights && first_weights % 1024 != 0) return false;
    const int fewest = std::max(first_tiles(plan) > 1 ? a_tiles : 1, 2);
    for (int a_stages = std::clamp(4 * a_tiles, fewest, std::max(fewest, most_stages));
         a_stages >= fewest; --a_stages) {
      if (a_stages * first.a_stage_bytes % 1024 != 0) continue;
      const int64_t fixed =
          int64_t{a_stages} * first.a_stage_bytes + between_steps * plan.first.tile_rows * 128;
      const int64_t room = gpu_.shared_bytes - fixed - 16 * (1 + a_stages + most_stages);
      const int64_t stationary =
          first_weights + second_tiles(plan) * second.k_steps * second.b_stage_bytes;
      const int64_t ring = std::min<int64_t>(room / plan.weights_stage_bytes, most_stages);
      // Weights come from the L2 cache and A from memory, so both need about as many bytes in
      // flight.
      const bool is_deep =
          ring >= 3 && (2 * ring * plan.weights_stage_bytes >= fixed || a_stages == fewest);
      if (persistent.stationary_weights ? stationary > room : !is_deep) continue;
      persistent.a_stages = a_stages;
      plan.first.persistent = persistent;
      plan.first.stages = persistent.stationary_weights ? 1 : static_cast<int>(ring);
      plan.barrier_offset = static_cast<int>(
          fixed + (persistent.stationary_weights ? stationary : ring * plan.weights_stage_bytes));
      return true;
    }
    return false;
  }

  /// A guess, only to rank the plans of one chain.
  double cycles(const ChainPlan& plan) const {
    const int groups = plan.first.consumer_threads / 128;
    const double slabs = plan.first.tile_rows / 64.0;
    double products = 0;
    double epilogues = 0;
    double weights = 0;
    double waits = 0;
    const auto add = [&](const GemmSizes& sizes, const GemmPlan& part, const GemmLayout& layout) {
      const double tiles = real(sizes.columns / part.tile_columns);
      const double slices = real(divide_up(sizes.channel_bytes, 32) * sizes.window);
      products +=
          tiles * slices * slabs * std::max(part.tile_columns / 2.0, 18 + part.tile_columns / 4.0);
      epilogues += slabs * real(sizes.columns) / 2 / vector_width_of(sizes, part) *
                   sizes.epilogue_instructions * 0.6;
      weights += tiles * real(layout.k_steps) * layout.b_box_bytes;
      // Loads that do not fit in registers beside the accumulators are waited for.
      const bool is_tight = layout.spare_registers < 40 + 4 * sizes.fetched_registers;
      waits += tiles * (is_tight && sizes.fetched_registers > 1 ? 1000 : 400);
    };
    const GemmLayout first = first_layout(plan);
    add(chain_.first_sizes, plan.first, first);
    add(chain_.second_sizes, plan.second, second_layout(plan));
    const double a_tiles = real(first.k_steps / first.a_reuse);
    const PersistentPlan persistent = plan.first.persistent.value_or(PersistentPlan());
    const double loads =
        (a_tiles * first.a_box_bytes + (persistent.stationary_weights ? 0 : weights)) / 45 +
        1000 * a_tiles / persistent.a_stages;
    const double alone = (products + epilogues) / groups + waits;
    const auto cube = [](double x) { return x * x * x; };
    const double tile = std::cbrt(cube(products) + cube(epilogues) + cube(loads) + cube(alone));
    return real(divide_up(first.row_tiles, gpu_.multiprocessors)) * tile + alone;
  }

  const GemmChain& chain_;
  const Gpu& gpu_;
  int fold_;  ///< The first GEMM's columns for each that the second reads.
  std::vector<std::pair<double, ChainPlan>> plans_;
};

bool can_chain(const GemmChain& chain, const Gpu& gpu) {
  const auto is_plain = [](const Gemm& gemm) {
    return (gemm.math == Math::f16 || gemm.math == Math::bf16) && gemm.batch_axes.empty() &&
           gemm.b.is_constant() && gemm.columns.is_constant() && gemm.columns.constant() % 8 == 0 &&
           fits_tensor_maps(gemm);
  };
  return gpu.has_hopper_kernels() && is_plain(chain.first) && is_plain(chain.second) &&
         chain.first.math == chain.second.math && chain.second_sizes.channel_bytes % 32 == 0 &&
         !chain.second_sizes.has_misaligned_rows;
}

Region region_of(const NextProduct& next) { return {.task = next.task, .body = next.body}; }

}  // namespace

GemmChain::GemmChain(const TacticRequest& request)
    : second_region(region_of(request.region.next.value())),
      first(gemm_of(request.schedule, request.region)),
      second(gemm_of(request.schedule, second_region)),
      first_sizes(sizes_of(first, request)),
      second_sizes(
          sizes_of(second, {request.schedule, second_region, request.gpu, request.symbols})) {}

int ChainPlan::shared_bytes() const {
  if (first.mma == MmaKind::warp) return barrier_offset;
  return barrier_offset + 16 * (1 + first.persistent.value().a_stages + first.stages);
}

std::string ChainPlan::name() const {
  return fmt::format("chain {}, then {} columns", to_string(first), second.tile_columns);
}

std::vector<ChainPlan> chain_plans(const GemmChain& chain, const Gpu& gpu) {
  if (!gpu.has_hopper_kernels()) return warp_chain_plans(chain, gpu);
  return can_chain(chain, gpu) ? ChainSearch(chain, gpu).run() : std::vector<ChainPlan>();
}

bool is_worth_chaining(const TacticRequest& request) {
  if (request.region.prologue) return is_worth_a_prologue(request);
  const GemmChain chain(request);
  const auto weights = [](const GemmSizes& sizes) { return sizes.columns * sizes.k_bytes(); };
  // A block has all the columns of its rows, so it takes many rows to fill the chip.
  return chain.first_sizes.rows >= int64_t{request.gpu.multiprocessors} * 60 &&
         weights(chain.first_sizes) + weights(chain.second_sizes) <= most_weight_bytes &&
         !chain_plans(chain, request.gpu).empty();
}

std::vector<KernelTactic> chain_tactics(const TacticRequest& request) {
  constexpr std::array<size_t, 6> counts = {1, 1, 2, 3, 6, 16};
  const GemmChain chain(request);
  std::vector<ChainPlan> chosen;
  std::vector<KernelTactic> tactics;
  for (const ChainPlan& plan : chain_plans(chain, request.gpu)) {
    if (tactics.size() == counts.at(std::clamp(request.effort, 0, 5))) break;
    // Where the guess is wrong, it is mostly about the rows.
    const auto is_alike = [&](const ChainPlan& other) {
      return other.first.tile_rows == plan.first.tile_rows &&
             other.first.consumer_threads == plan.first.consumer_threads;
    };
    if (std::ranges::count_if(chosen, is_alike) > std::max(request.effort - 3, 0)) continue;
    chosen.push_back(plan);
    tactics.push_back(write_chain(request, chain, plan));
  }
  return tactics;
}

}  // namespace quench::cuda
