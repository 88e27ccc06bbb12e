#pragma once

#include "cuda/codegen/product_plan.h"

/// Products whose operands the copy engine loads, a box at a time.
namespace quench::cuda {

/// Whether tensor maps that are made for the greatest sizes of a bucket describe both operands.
bool fits_tensor_maps(const Product& product);

/// The patch of at most `tile_rows` rows that covers the product in the fewest tiles.
Patch plain_patch(const Product& product, const ProductSizes& sizes, int tile_rows);

/// The best patch of exactly `slabs` x `slab_rows` rows to load with its halo, if there is any.
std::optional<Patch> halo_patch(const Product& product, const ProductSizes& sizes, int slab_rows,
                                int slabs);

/// Where row `row` of a tile lies in its patch.
Index place_in_patch(const ProductPlan& plan, const Expr& row);

/// The number of patches along each row axis.
Shape patch_counts(const Product& product, const Patch& patch);

/// An operand's tensor, and the corner of the box that a tile needs at a step.
struct BoxedOperand {
  TensorMap map;
  Index corner;
};
BoxedOperand boxed_a(const Product& product, const ProductPlan& plan, const Expr& batch,
                     const Expr& row_tile, const Expr& step);
BoxedOperand boxed_b(const Product& product, const ProductPlan& plan, const Expr& batch,
                     const Expr& first_column, const Expr& step);

/// The same for a constant B, with the columns shuffled for an epilogue that has `lanes`.
BoxedOperand shuffled_b(const Product& product, const ProductPlan& plan, int lanes,
                        const Expr& first_column, const Expr& step);

/// The offset in bytes, in a stage of A, of a tile's row at a position of the window.
Expr offset_in_stage(const Product& product, const ProductPlan& plan, const Expr& row,
                     const Expr& position);

}  // namespace quench::cuda
