// Lists the ways to compute a product.

#include <algorithm>

#include "cuda/codegen/product_boxes.h"
#include "cuda/codegen/product_plan.h"

namespace quench::cuda {
namespace {

using Core = ProductPlan::Core;

constexpr int most_stages = 32;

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

class Search {
 public:
  Search(const Product& product, const ProductSizes& sizes, const Gpu& gpu)
      : product_(product), sizes_(sizes), gpu_(gpu) {}

  std::vector<ProductPlan> run() {
    const bool has_tensor_cores =
        product_.math == Math::f16 || (product_.math != Math::f32 && gpu_.architecture >= 80);
    if (!has_tensor_cores) {
      add_portable_plans(Core::scalar, {256});
    } else if (gpu_.has_hopper_kernels()) {
      add_warpgroup_plans();
    } else {
      add_portable_plans(Core::warp, {64, 128, 256});
    }
    if (sizes_.rows <= 8 && product_.a.piece_bytes == 16 && product_.b.piece_bytes == 16) {
      add_thin_plans();
    }
    return std::move(plans_);
  }

 private:
  ProductLayout layout(const ProductPlan& plan) const { return layout_of(product_, sizes_, plan); }

  /// Gives the plan as many stages as fit beside its fellow residents, if that is enough.
  bool fit_stages(ProductPlan& plan) const {
    // The system keeps 1 KiB for each block.
    const int room = (gpu_.shared_bytes + 1024) / plan.residents - 1024;
    const int fewest_to_refill = plan.core == Core::warpgroup ? 3 : 2;
    const int64_t needed = product_.channels.is_constant()
                               ? layout(plan).block_steps
                               : std::max<int64_t>(layout(plan).block_steps, fewest_to_refill);
    int fits = 0;
    for (int too_many = static_cast<int>(std::min<int64_t>(needed, most_stages)) + 1;
         too_many - fits > 1;) {
      plan.stages = (fits + too_many) / 2;
      (layout(plan).shared_bytes <= room ? fits : too_many) = plan.stages;
    }
    plan.stages = fits;
    return fits >= std::min<int64_t>(needed, fewest_to_refill);
  }

  /// Adds the plan with each split and number of residents that makes sense.
  void add_variants(ProductPlan plan) {
    if (plan.tile_columns / sizes_.lanes > plan.workers) return;
    const ProductLayout whole = layout(plan);
    for (const int splits : {1, 2, 3, 4, 6, 8}) {
      const int64_t blocks = whole.tiles * splits;
      if (splits > 1 && (!gpu_.has_hopper_kernels() || splits > whole.steps / whole.reuse ||
                         blocks > 2 * int64_t{gpu_.multiprocessors})) {
        break;
      }
      plan.splits = splits;
      // One resident more than the grid needs leaves room for the next kernel to start.
      const int64_t most = std::min<int64_t>(divide_up(blocks, gpu_.multiprocessors) + 1, 4);
      int stages = 0;
      for (plan.residents = static_cast<int>(most); plan.residents > 0; --plan.residents) {
        if (layout(plan).spare_registers < 0 || plan.threads() * plan.residents > 1024) continue;
        if (!fit_stages(plan) || plan.stages == stages) continue;
        stages = plan.stages;
        plans_.push_back(plan);
      }
    }
  }

  void add_portable_plans(Core core, std::initializer_list<int> worker_counts) {
    for (int rows = 16; rows <= 256; rows *= 2) {
      for (int columns = 16; columns <= 256; columns *= 2) {
        for (const int workers : worker_counts) {
          const ProductPlan plan{core, rows, columns, workers};
          const auto [height, width] = warp_tile(plan);
          const bool even = std::min(height, width) >= 16 && std::max(height, width) <= 64;
          if (core == Core::warp ? even : std::max(rows, columns) <= 128) {
            add_variants(plan);
          }
        }
      }
    }
  }

  void add_warpgroup_plans() {
    const bool boxed = fits_tensor_maps(product_);
    for (const bool swapped : {false, true}) {
      const int64_t left_size = swapped ? sizes_.columns : sizes_.rows;
      for (const int width : tight_widths(swapped ? sizes_.rows : sizes_.columns, product_.math)) {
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
          const ProductPlan plan{Core::warpgroup, swapped ? width : left, swapped ? left : width,
                                 128 * groups, swapped};
          // The copy engine is slow on short rows, which a gather packs side by side.
          if (!boxed || (sizes_.window > 1 && sizes_.channel_bytes < 128)) add_variants(plan);
          if (boxed) add_boxed_plans(plan);
        }
      }
    }
  }

  void add_boxed_plans(ProductPlan plan) {
    if (!sizes_.has_moments) plan.row_bytes = power_of_two_for(sizes_.channel_bytes, 32, 128);
    auto& patch = plain_patches_[plan.tile_rows / 8];
    if (!patch) patch = plain_patch(product_, sizes_, plan.tile_rows);
    plan.patch = patch;
    add_variants(plan);
    plan.patch = halo_patch(product_, sizes_, plan.slab_rows(), plan.tile_rows / plan.slab_rows());
    if (plan.patch) add_variants(plan);
  }

  /// A step is 16 bytes for each thread, and a stage is the registers that hold one.
  void add_thin_plans() {
    const int rows = power_of_two_for(sizes_.rows, 1, 8);
    const int64_t chunks = divide_up(sizes_.depth_bytes(), 16);
    for (int stages = 1; stages <= 4 && (stages - 1) * 32 < chunks; ++stages) {
      const auto workers =
          static_cast<int>(std::min<int64_t>(divide_up(chunks, 32 * stages) * 32, 512));
      for (int columns = 1; columns <= 16 && rows * columns <= std::min(workers, 64);
           columns *= 2) {
        ProductPlan plan{Core::thin, rows, columns, workers};
        plan.row_bytes = 16 * workers;
        plan.stages = stages;
        if (stages * columns <= 16 && layout(plan).spare_registers >= 0) plans_.push_back(plan);
      }
    }
  }

  const Product& product_;
  const ProductSizes& sizes_;
  const Gpu& gpu_;
  std::array<std::optional<Patch>, 512 / 8 + 1> plain_patches_;  ///< By rows / 8.
  std::vector<ProductPlan> plans_;
};

}  // namespace

std::vector<ProductPlan> possible_plans(const Product& product, const ProductSizes& sizes,
                                        const Gpu& gpu) {
  std::vector<ProductPlan> plans = Search(product, sizes, gpu).run();
  std::ranges::move(streamed_plans(product, sizes, gpu), std::back_inserter(plans));
  return plans;
}

}  // namespace quench::cuda
