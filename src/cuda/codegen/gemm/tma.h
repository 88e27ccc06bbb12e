#pragma once

#include "cuda/codegen/gemm/plan.h"

/// Tensor maps and boxes, for GEMMs whose operands TMA loads.
namespace quench::cuda {

/// Whether tensor maps that are made for the greatest sizes of a bucket describe both operands.
bool fits_tensor_maps(const Gemm& gemm);

/// The patch of at most `tile_rows` rows that covers the GEMM in the fewest tiles.
Patch plain_patch(const Gemm& gemm, const GemmSizes& sizes, int tile_rows);

/// The best patch of exactly `slabs` x `slab_rows` rows to load with its halo, if there is any.
std::optional<Patch> halo_patch(const Gemm& gemm, const GemmSizes& sizes, int slab_rows, int slabs);

/// Where row `row` of a tile lies in its patch.
Index index_in_patch(const GemmPlan& plan, const Expr& row);

/// The number of patches along each row axis.
Shape patch_counts(const Gemm& gemm, const Patch& patch);

/// An operand's tensor, and the corner of the box that a tile needs at a step.
struct TmaOperand {
  TensorMap map;
  Index corner;
};
TmaOperand tma_operand_a(const Gemm& gemm, const GemmPlan& plan, const Expr& batch,
                         const Expr& row_tile, const Expr& step);
TmaOperand tma_operand_b(const Gemm& gemm, const GemmPlan& plan, const Expr& batch,
                         const Expr& first_column, const Expr& step);

/// The same for a constant B, with the columns permuted so that wgmma leaves each thread
/// `vector_width` adjacent ones.
TmaOperand tma_operand_permuted_b(const Gemm& gemm, const GemmPlan& plan, int vector_width,
                                  const Expr& first_column, const Expr& step);

/// The offset in bytes, in a stage of A, of a tile's row at a position of the window.
Expr offset_in_stage(const Gemm& gemm, const GemmPlan& plan, const Expr& row, const Expr& position);

}  // namespace quench::cuda
