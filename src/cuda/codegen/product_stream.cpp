// Lists the ways in which kernels/product_stream.cuh can compute a product.

#include <algorithm>

#include "cuda/codegen/product_boxes.h"
#include "cuda/codegen/product_plan.h"

namespace quench::cuda {
namespace {

constexpr int most_stages = 32;
/// The epilogue works beside the sums, which stay in their registers.
constexpr int epilogue_registers = 22;

bool can_stream(const Product& product, const ProductSizes& sizes, const Gpu& gpu) {
  return gpu.has_hopper_kernels() && product.math != Math::f32 && product.batch_axes.empty() &&
         product.b.is_constant() && sizes.columns % 16 == 0 && fits_tensor_maps(product);
}

class Search {
 public:
  Search(const Product& product, const ProductSizes& sizes, const Gpu& gpu)
      : product_(product), sizes_(sizes), gpu_(gpu) {}

  std::vector<ProductPlan> run() {
    for (const auto& [groups, slabs] :
         {std::pair(1, 1), {1, 2}, {1, 4}, {2, 1}, {2, 2}, {3, 1}, {4, 1}}) {
      const int rows = 64 * groups * slabs;
      if (rows - 64 >= sizes_.rows) continue;
      for (const auto& patch : {std::optional(plain_patch(product_, sizes_, rows)),
                                halo_patch(product_, sizes_, 64, groups * slabs)}) {
        for (int columns = 16; patch && columns * slabs <= 256; columns += 16) {
          const bool is_useful =
              columns < sizes_.columns + 16 && (columns % 32 == 0 || sizes_.columns % columns == 0);
          if (is_useful)
            add_teams({ProductPlan::Core::warpgroup, rows, columns, 128 * groups, false, patch});
        }
      }
    }
    return std::move(plans_);
  }

 private:
  ProductLayout layout(const ProductPlan& plan) const { return layout_of(product_, sizes_, plan); }

  void add_teams(ProductPlan plan) {
    if (!sizes_.has_moments) plan.row_bytes = power_of_two_for(sizes_.channel_bytes, 32, 128);
    const int64_t tiles = layout(plan).tiles;
    const auto column_tiles = static_cast<int>(divide_up(sizes_.columns, plan.tile_columns));
    const bool repeats = tiles > gpu_.multiprocessors;
    for (const bool keeps_weights : {false, true}) {
      const int blocks =
          gpu_.multiprocessors - (keeps_weights ? gpu_.multiprocessors % column_tiles : 0);
      for (int teams = 1; teams <= (repeats && plan.workers <= 256 ? 2 : 1); ++teams) {
        // A second resident is the next kernel, which matters only to a short one.
        for (plan.residents = 1; blocks > 0 && plan.residents <= (repeats ? 1 : 2);
             ++plan.residents) {
          add_if_it_fits(plan,
                         {blocks, teams, 1, keeps_weights, repeats && teams * plan.workers > 128});
        }
      }
    }
  }

  /// Shares the memory out so that both operands are about equally far ahead.
  void add_if_it_fits(ProductPlan plan, Streaming streaming) {
    plan.streaming = streaming;
    const ProductLayout facts = layout(plan);
    if (facts.spare_registers < epilogue_registers + sizes_.constant_registers / 2) return;
    const int room = (gpu_.shared_bytes + 1024) / plan.residents - 1024;
    const int64_t steps = facts.steps * divide_up(facts.tiles, streaming.blocks);
    for (auto ahead =
             static_cast<int>(std::clamp<int64_t>(steps, 2, int64_t{most_stages} * facts.reuse));
         ahead >= std::min<int64_t>(std::max<int64_t>(steps, 2), 3); --ahead) {
      // A stage is released when the next one is in use, so a ring needs two.
      streaming.a_stages = static_cast<int>(std::max<int64_t>(divide_up(ahead, facts.reuse), 2));
      plan.stages =
          streaming.keeps_weights ? static_cast<int>(facts.steps) : std::min(ahead, most_stages);
      const int bytes = streaming.a_stages * (facts.a_stage_bytes + 16) +
                        plan.stages * (facts.b_stage_bytes + 16) + 32;
      if (bytes > room) continue;
      plan.streaming = streaming;
      return plans_.push_back(plan);
    }
  }

  const Product& product_;
  const ProductSizes& sizes_;
  const Gpu& gpu_;
  std::vector<ProductPlan> plans_;
};

}  // namespace

std::vector<ProductPlan> streamed_plans(const Product& product, const ProductSizes& sizes,
                                        const Gpu& gpu) {
  if (!can_stream(product, sizes, gpu)) return {};
  return Search(product, sizes, gpu).run();
}

}  // namespace quench::cuda
