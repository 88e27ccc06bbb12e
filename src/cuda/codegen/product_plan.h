#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/codegen/product.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {

/// A product at the sizes that it should be fast at, and what its epilogue asks of a kernel.
struct ProductSizes {
  int64_t batches = 1;
  Dims row_dims;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t channel_bytes = 0;
  int64_t window = 1;

  bool has_moments = false;
  int lanes = 8;
  int constant_registers = 0;  ///< For a bias and the like.
  /// For each call of the epilogue, that is for `lanes` elements.
  int fetched_registers = 0;
  int epilogue_instructions = 0;
  int epilogue_bytes = 0;

  int64_t depth_bytes() const { return channel_bytes * window; }
};

/// The rows of a tile that the copy engine loads, as a box over the product's row axes.
struct Patch {
  Dims extents;
  /// If set, the patch is loaded once with its halo, rather than once for each position of the
  /// window. wgmma then needs its rows in evenly spaced groups of 8: a group lies along the
  /// innermost axis, and the groups of one instruction follow each other along this axis.
  std::optional<int> group_axis;
};

/// What a copying thread keeps when it lends its registers.
inline constexpr int copier_registers = 32;

/// For blocks that take tile after tile (product_stream.cuh).
struct Streaming {
  int blocks = 1;
  int teams = 1;  ///< Of workers, which take turns.
  int a_stages = 1;
  bool keeps_weights = false;  ///< If so, B has a stage for each step.
  /// Whether the copying warps fill a warpgroup, so as to leave their registers to the workers.
  bool lends_registers = false;
};

/// How one kernel computes a product.
struct ProductPlan {
  enum class Core : std::uint8_t {
    thin,       ///< product_thin.cuh
    scalar,     ///< product_cores.cuh
    warp,       ///< product_cores.cuh
    warpgroup,  ///< product_hopper.cuh
  };
  Core core = Core::scalar;
  int tile_rows = 0;
  int tile_columns = 0;
  int workers = 128;  ///< The threads that multiply.
  /// Whether the columns take the 64-wide side of wgmma.
  bool swapped = false;
  /// Set if the copy engine loads the operands. Otherwise the workers gather them.
  std::optional<Patch> patch;
  int row_bytes = 128;  ///< The depth of one step.
  int stages = 1;
  int splits = 1;     ///< The blocks of a cluster, which share a tile's depth.
  int residents = 1;  ///< The blocks that should fit on a multiprocessor together.
  std::optional<Streaming> streaming;

  bool has_halo() const { return patch && patch->group_axis; }
  int threads() const {
    if (streaming) return streaming->teams * workers + (streaming->lends_registers ? 128 : 64);
    return workers + (patch ? 32 : 0);
  }
  /// The rows of A that one wgmma takes.
  int slab_rows() const { return swapped ? tile_rows : 64; }
};

/// What follows from a plan.
struct ProductLayout {
  int64_t tiles = 1;
  int64_t row_tiles = 1;
  int64_t steps = 1;  ///< Of a whole tile.
  int64_t block_steps = 1;
  int reuse = 1;  ///< The steps that one tile of A serves.
  int a_stages = 1;
  int a_box_bytes = 0;  ///< What one load brings.
  int b_box_bytes = 0;
  int a_stage_bytes = 0;
  int b_stage_bytes = 0;
  int sums_pitch = 0;       ///< In floats, of the tile that the epilogue reads.
  int received_offset = 0;  ///< Of the sums from the other blocks of a cluster.
  int barrier_offset = 0;
  int shared_bytes = 0;
  int spare_registers = 0;  ///< Of a worker, in the main loop. Negative if the plan would spill.
  int sum_registers = 0;
  int worker_registers = 0;
};

ProductSizes sizes_of(const Product& product, const TacticRequest& request);
ProductLayout layout_of(const Product& product, const ProductSizes& sizes, const ProductPlan& plan);
/// Equal only for equal plans.
std::string to_string(const ProductPlan& plan);

/// The neighbouring columns that one call of the epilogue takes.
int lanes_of(const ProductSizes& sizes, const ProductPlan& plan);

/// A warp's part of the tile, rows first, with Core::warp.
std::pair<int, int> warp_tile(const ProductPlan& plan);

/// Every plan that is right for the product and fits the GPU. Never empty.
std::vector<ProductPlan> possible_plans(const Product& product, const ProductSizes& sizes,
                                        const Gpu& gpu);

/// Those of them that are streamed.
std::vector<ProductPlan> streamed_plans(const Product& product, const ProductSizes& sizes,
                                        const Gpu& gpu);

/// A guess at the kernel's time in a chain of kernels, in clock cycles.
double estimate_cycles(const Product& product, const ProductSizes& sizes, const ProductPlan& plan,
                       const Gpu& gpu);

/// Up to `count` plans that promise to be fast and are unlike each other, the best first.
std::vector<ProductPlan> likeliest_plans(const Product& product, const ProductSizes& sizes,
                                         const Gpu& gpu, int count);

KernelTactic write_product(const TacticRequest& request, const Product& product,
                           const ProductSizes& sizes, const ProductPlan& plan);

}  // namespace quench::cuda
