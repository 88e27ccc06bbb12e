// Lists the ways to compute a product with packed weights, and guesses their times in clock cycles.

#include <algorithm>
#include <cmath>

#include "cuda/codegen/gemm/packed.h"

namespace quench::cuda {
namespace {

class PackedSearch {
  // As in kernels/packed_weights.cuh.
  static constexpr int tile = 16;
  static constexpr int chunk = 64;
  /// Fitted on an H200. Bytes for each cycle and multiprocessor, from memory and from the L2 cache.
  static constexpr double weights_rate = 17;
  static constexpr double cache_rate = 45;
  static constexpr double latency = 1100;

 public:
  struct Candidate {
    PackedPlan plan;
    double cycles = 0;
  };

  PackedSearch(const TacticRequest& request, const Gemm& gemm, const GemmSizes& sizes)
      : gemm_(gemm),
        sizes_(sizes),
        gpu_(request.gpu),
        weights_(std::get<MatMulTask>(request.region.task).packed.value()),
        zero_bytes_(weights_.zeros ? static_cast<int>(
                                         byte_size(request.schedule.buffers[*weights_.zeros].dtype))
                                   : 0),
        chunks_(divide_up(gemm.channels.constant(), chunk)) {}

  std::vector<Candidate> run() {
    const bool has_mma =
        gemm_.math == Math::f16 || (gemm_.math != Math::f32 && gpu_.architecture >= 80);
    const bool is_half = gemm_.element_bytes() == 2;
    if (sizes_.rows <= 8 && !sizes_.has_unbounded_rows && gemm_.a.piece_bytes == 16) {
      // Rounding each weight to TF32 costs more than two FMAs.
      add_gemv_plans(has_mma && (is_half || sizes_.rows > 2) ? MmaKind::warp : MmaKind::simt);
    }
    const bool has_wgmma = is_half && gpu_.has_hopper_kernels();
    if (has_wgmma) add_gemm_plans(MmaKind::warpgroup, 256);
    if (has_mma) add_gemm_plans(MmaKind::warp, has_wgmma ? 16 : 128);
    if (!has_mma || !gpu_.has_tensor_cores) add_gemm_plans(MmaKind::simt, 32);
    return std::move(candidates_);
  }

 private:
  /// Of one tile.
  int stage_bytes(int chunks) const {
    const auto blocks = static_cast<int>(divide_up(int64_t{chunks} * chunk, weights_.format.block));
    return chunks * chunk * tile * weights_.format.bits / 8 +
           blocks * tile * (gemm_.element_bytes() + zero_bytes_);
  }

  /// The system keeps 1 KiB for each block.
  int room_for(int blocks_per_sm) const {
    return (gpu_.shared_bytes + 1024) / blocks_per_sm - 1024;
  }

  /// A warp's instructions for one chunk of one tile.
  double chunk_instructions(MmaKind mma, int rows, int tiles) const {
    const bool is_half = gemm_.element_bytes() == 2;
    const double groups = real(divide_up(rows, 8));
    if (mma == MmaKind::simt) return 115 + rows * (32 + 8.0 / tiles);
    if (mma == MmaKind::warpgroup) return 70;
    return is_half ? 65 + groups * (4 + 2.0 / tiles) : 150 + groups * (8 + 24.0 / tiles);
  }

  void add_gemv_plans(MmaKind mma) {
    for (const int most_warps : {16, 8}) {
      for (const int step_chunks : {1, 2, 4}) {
        const int64_t steps = chunks_ / step_chunks;
        if (chunks_ % step_chunks != 0 || (step_chunks > 1 && steps < most_warps)) break;
        const int64_t share = divide_up(steps, most_warps);
        const int threads = static_cast<int>(divide_up(steps, share)) * warp_size;
        const int rows = power_of_two_for(sizes_.rows, 1, 8);
        // The activations pass through the registers, 16 bytes in each thread at a time.
        const int64_t pieces =
            (rows + (weights_.gains ? 1 : 0)) *
            divide_up(share * step_chunks * chunk * gemm_.element_bytes(), int64_t{16} * warp_size);
        if (pieces > 18) continue;
        PackedPlan plan = {{MmaKind::gemv, rows, tile, threads}, mma};
        plan.step_chunks = step_chunks;
        // Few registers leave room for the next kernel to start loading its weights.
        plan.gemm.blocks_per_sm = (pieces <= 9 && rows <= 4 ? 32 : 16) / most_warps;
        for (int blocks = 16 / most_warps; blocks <= plan.gemm.blocks_per_sm; blocks *= 2) {
          add_gemv_depths(plan, blocks, share);
        }
      }
    }
  }

  /// With tiles so wide that each multiprocessor has about that many blocks.
  void add_gemv_depths(PackedPlan plan, int blocks_per_sm, int64_t share) {
    GemmPlan& tiling = plan.gemm;
    const int warps = tiling.threads() / warp_size;
    const int64_t tiles = std::min<int64_t>(
        divide_up(sizes_.columns, int64_t{tile} * blocks_per_sm * gpu_.multiprocessors),
        tiling.threads() * vector_width_of(sizes_, tiling) / (tiling.tile_rows * tile));
    const int64_t a_bytes = tiling.tile_rows * chunks_ * chunk * gemm_.element_bytes();
    if (tiles == 0 || a_bytes > gpu_.shared_bytes) return;
    tiling.tile_columns = static_cast<int>(tiles) * tile;
    plan.weights_offset = static_cast<int>(a_bytes);
    const int sums_bytes = warps * tiling.tile_rows * (tiling.tile_columns + 2) * 4;
    const int step_bytes = stage_bytes(plan.step_chunks);
    const int fits =
        (room_for(blocks_per_sm) - plan.weights_offset - sums_bytes) / (warps * step_bytes);

    const double waves =
        real(divide_up(divide_up(sizes_.columns, tiling.tile_columns), gpu_.multiprocessors));
    const double steps = real(share * tiles);
    const double issue =
        steps * std::max(waves * warps / 4.0, 3.0) *
        (40 + plan.step_chunks * chunk_instructions(plan.mma, tiling.tile_rows, 1));
    // Blocks that start early may crowd into half of the multiprocessors.
    const double crowding = blocks_per_sm < tiling.blocks_per_sm ? 1.1 : 1;
    for (const int in_flight : {2 << 10, 4 << 10}) {  // For each warp. More is seldom better.
      tiling.stages = static_cast<int>(
          std::min({divide_up(in_flight, step_bytes) + 1, share * tiles + 1, int64_t{fits}}));
      if (tiling.stages < 2) return;
      plan.sums_offset = plan.weights_offset + tiling.stages * warps * step_bytes;
      plan.layout = layout_of(gemm_, sizes_, tiling);
      plan.layout.shared_bytes = plan.sums_offset + sums_bytes;
      const double loading = std::min<double>(waves, blocks_per_sm) * warps * (tiling.stages - 1);
      const double rate = std::min(weights_rate, loading * step_bytes / (1.5 * latency));
      const double work = std::hypot(waves * steps * warps * step_bytes / rate, issue / 2);
      candidates_.push_back({plan, std::ceil(waves / blocks_per_sm) * latency + crowding * work +
                                       waves * (300 + real(a_bytes) / cache_rate) + tiling.stages});
    }
  }

  void add_gemm_plans(MmaKind mma, int most_rows) {
    for (int rows = 8; rows <= most_rows && (rows == 8 || rows / 2 < sizes_.rows); rows *= 2) {
      for (const int warps : {4, 8}) {
        for (const int tiles : {1, 2, 4}) {
          const int columns = warps * tiles * tile;
          if (columns > 4 * tile && columns / 2 >= sizes_.columns) continue;
          PackedPlan plan = {{MmaKind::simt, rows, columns, warps * warp_size, /*swapped=*/true},
                             mma};
          // FMAs take long enough to hide the cost of a step.
          const int most_chunks = mma == MmaKind::simt ? 1 : 4;
          for (; plan.step_chunks <= most_chunks && chunks_ % plan.step_chunks == 0;
               plan.step_chunks *= 2) {
            add_splits(plan, tiles);
          }
        }
      }
    }
  }

  void add_splits(PackedPlan plan, int tiles) {
    GemmPlan& tiling = plan.gemm;
    const int64_t all_tiles =
        divide_up(sizes_.rows, tiling.tile_rows) * divide_up(sizes_.columns, tiling.tile_columns);
    for (const int split_k : {1, 2, 3, 4, 6, 8}) {
      const int64_t blocks = all_tiles * split_k;
      if (split_k > 1 &&
          (!gpu_.has_hopper_kernels() || blocks > 4 * int64_t{gpu_.multiprocessors} ||
           2 * int64_t{split_k} * plan.step_chunks > chunks_)) {
        break;
      }
      tiling.split_k = split_k;
      // The highest occupancy that fits, and is of use.
      const int64_t most = std::min<int64_t>(divide_up(blocks, gpu_.multiprocessors) + 1, 4);
      for (tiling.blocks_per_sm = static_cast<int>(most); tiling.blocks_per_sm > 0;
           --tiling.blocks_per_sm) {
        if (!lay_out(plan, tiles)) continue;
        candidates_.push_back({plan, gemm_cycles(plan, tiles, real(blocks))});
        break;
      }
    }
  }

  /// Gives the plan its stages. False if those, or its registers, do not fit.
  bool lay_out(PackedPlan& plan, int tiles) const {
    GemmPlan& tiling = plan.gemm;
    const int row_bytes = plan.step_chunks * chunk * gemm_.element_bytes();
    const int step_bytes = (tiling.tile_rows + (weights_.gains ? 1 : 0)) * row_bytes +
                           tiling.tile_columns / tile * stage_bytes(plan.step_chunks);
    // Before Ampere the copies are synchronous, so more stages hide nothing.
    const bool is_synchronous = gpu_.architecture < 80;
    const int least = plan.mma == MmaKind::warpgroup ? 4 : is_synchronous ? 2 : 3;
    const int most = is_synchronous ? least : least + 3 / plan.step_chunks;
    const int room = room_for(tiling.blocks_per_sm) - 16;
    tiling.stages = std::min(room / step_bytes, most);
    if (tiling.stages < least || tiling.threads() * tiling.blocks_per_sm > 1024) return false;

    GemmLayout& layout = plan.layout = layout_of(gemm_, sizes_, tiling);
    const int slices_bytes = layout.received_offset / tiling.split_k * (2 * tiling.split_k - 1);
    plan.weights_offset = tiling.stages * tiling.tile_rows * row_bytes;
    layout.barrier_offset = std::max(tiling.stages * step_bytes, slices_bytes);
    layout.shared_bytes = layout.barrier_offset + 16;

    if (plan.mma == MmaKind::simt) layout.accumulator_registers *= 4;
    const auto blocks = static_cast<int>(divide_up(chunk, weights_.format.block));
    const int for_a_tile = weights_.format.bits + (plan.mma == MmaKind::warpgroup ? 19 : 11) +
                           blocks * (gemm_.element_bytes() + (zero_bytes_ > 0 ? 4 : 0)) / 2;
    const auto passes =
        static_cast<int>(divide_up(8 * int64_t{tiling.tile_rows}, tiling.threads()));
    layout.spare_registers = layout.consumer_registers - layout.accumulator_registers - 36 -
                             tiles * for_a_tile - passes * (sizes_.has_moments ? 3 : 2) -
                             (gemm_.a.piece_bytes < 16 ? 16 : 0);
    return layout.barrier_offset <= room && layout.spare_registers >= 0;
  }

  double gemm_cycles(const PackedPlan& plan, int tiles, double blocks) const {
    const GemmPlan& tiling = plan.gemm;
    const double rows = tiling.tile_rows;
    const double area = rows * tiling.tile_columns;
    const double warps = real(tiling.threads() / warp_size);
    const double a_bytes = rows * chunk * gemm_.element_bytes();
    const double b_bytes = real(tiling.tile_columns / tile) * stage_bytes(1);
    const double waves = std::ceil(blocks / gpu_.multiprocessors);

    // For one chunk of one block.
    const double instructions =
        (70.0 + 15 * tiles) / plan.step_chunks + 8 * std::ceil(a_bytes / 16 / tiling.threads()) +
        tiles * chunk_instructions(plan.mma, tiling.tile_rows, tiles) +
        (weights_.gains ? 8 + 16 * tiles : 0) + (sizes_.has_moments ? 40 : 0);
    const double mma_rate = gpu_.has_tensor_cores ? 32.0 / gemm_.element_bytes() : 1;
    const double multiplying = plan.mma == MmaKind::warpgroup
                                   ? std::max(rows, 16.0) * tiling.tile_columns / 32
                               : plan.mma == MmaKind::warp ? area / mma_rate
                                                           : 0;
    const double busy =
        std::hypot(multiplying, 1.3 * instructions * warps / 4, (a_bytes + b_bytes) / cache_rate);
    const double alone = std::max(busy + 150.0 / plan.step_chunks + 2 * instructions / warps,
                                  latency / ((tiling.stages - 1) * plan.step_chunks));

    const double steps = real(divide_up(chunks_ / plan.step_chunks, tiling.split_k));
    const double chunks = steps * plan.step_chunks;
    const double rounds = std::ceil(waves / tiling.blocks_per_sm);
    const double epilogue = area / 5 + (tiling.split_k > 1 ? latency + area / 4 : 0);
    const double memory = real(divide_up(sizes_.columns, tile) * chunks_) * stage_bytes(1) /
                          (weights_rate * gpu_.multiprocessors);
    return std::hypot(std::max(waves * (chunks * busy + epilogue / 2),
                               rounds * (2 * latency + chunks * alone + epilogue)),
                      memory);
  }

  const Gemm& gemm_;
  const GemmSizes& sizes_;
  const Gpu& gpu_;
  const PackedWeights& weights_;
  int zero_bytes_;
  int64_t chunks_;
  std::vector<Candidate> candidates_;
};

}  // namespace

std::vector<PackedPlan> likeliest_packed_plans(const TacticRequest& request, const Gemm& gemm,
                                               const GemmSizes& sizes, int count) {
  using Candidate = PackedSearch::Candidate;
  std::vector<Candidate> candidates = PackedSearch(request, gemm, sizes).run();
  std::vector<PackedPlan> chosen;
  while (std::ssize(chosen) < count && !candidates.empty()) {
    chosen.push_back(std::ranges::min_element(candidates, {}, &Candidate::cycles)->plan);
    const GemmPlan& last = chosen.back().gemm;
    const std::string name = to_string(chosen.back());
    std::erase_if(candidates,
                  [&](const Candidate& other) { return to_string(other.plan) == name; });
    // Where the guess is wrong about a plan, it is wrong about those like it.
    for (auto& [plan, cycles] : candidates) {
      if (plan.gemm.mma != last.mma || plan.mma != chosen.back().mma) continue;
      const bool has_same_tile =
          plan.gemm.tile_rows == last.tile_rows && plan.gemm.tile_columns == last.tile_columns;
      cycles *= has_same_tile ? 1.1 : 1.02;
    }
  }
  return chosen;
}

}  // namespace quench::cuda
