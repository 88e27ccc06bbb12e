// Writes the Problem that kernels/packed_problem.cuh declares.

#include "cuda/codegen/gemm/packed.h"

#include <fmt/format.h>

#include "cuda/codegen/wgmma.h"

namespace quench::cuda {
namespace {

void add_packed_operands(KernelWriter& writer, const MatMulTask& task) {
  const auto& [format, scales, factors, zeros, gains] = task.packed.value();
  const auto add_pointer = [&](std::string_view signature, std::optional<int> buffer) {
    writer.add_method(
        fmt::format("const {}()", signature),
        fmt::format("    return {};\n", buffer ? writer.pointer_to(*buffer) : "nullptr"));
  };
  const DType zero = zeros ? writer.schedule().buffers[*zeros].dtype : DType::u8;
  writer.add_member(fmt::format("using Zero = {};", storage_type(zero)));
  writer.add_constant("bits", format.bits);
  writer.add_constant("block_size", format.block);
  writer.add_constant("padded_k", format.padded_k(task.a.shape.back().constant()));
  writer.add_constant("common_zero", format.common_zero.value_or(-1));
  writer.add_constant("has_gains", gains ? 1 : 0);
  add_pointer("unsigned char* codes", task.b.buffer);
  add_pointer("Element* scales", scales);
  add_pointer("float* factors", factors);
  add_pointer("Zero* zeros", zeros);
  add_pointer("Element* gains", gains);
}

KernelTactic write_packed(const TacticRequest& request, const Gemm& gemm, const GemmSizes& sizes,
                          const PackedPlan& plan) {
  const GemmPlan& tiling = plan.gemm;
  const bool is_gemv = tiling.mma == MmaKind::gemv;
  KernelWriter writer(request.schedule, request.region);
  writer.include(is_gemv ? "packed_gemv.cuh" : "packed_gemm.cuh");
  write_all_but_b(writer, request.region, gemm, sizes, tiling, plan.layout);
  add_packed_operands(writer, std::get<MatMulTask>(request.region.task));
  writer.add_constant("weights_offset", plan.weights_offset);
  writer.add_constant("step_chunks", plan.step_chunks);
  if (is_gemv) writer.add_constant("sums_offset", plan.sums_offset);
  if (plan.mma == MmaKind::warpgroup) {
    add_wgmma(writer, "multiply",
              {.math = gemm.math, .width = tiling.tile_rows, .left_in_registers = true});
  }
  const std::string_view policy = plan.mma == MmaKind::warpgroup ? "Warpgroup"
                                  : plan.mma == MmaKind::warp    ? "Warp"
                                                                 : "Simt";
  Kernel kernel = writer.finish(
      fmt::format("packed_{}<Packed{}Mma>(problem);", is_gemv ? "gemv" : "gemm", policy),
      tiling.threads(), tiling.blocks_per_sm);
  kernel.cluster[0] = tiling.split_k;
  kernel.grid[0] = ceil_div(gemm.rows(), tiling.tile_rows) *
                   ceil_div(gemm.columns, tiling.tile_columns) * tiling.split_k;
  kernel.is_reversible = true;
  kernel.shared_bytes = plan.layout.shared_bytes;
  return {to_string(plan), {std::move(kernel)}, 0};
}

}  // namespace

std::string to_string(const PackedPlan& plan) {
  const GemmPlan& tiling = plan.gemm;
  const std::string_view kind = tiling.mma == MmaKind::gemv      ? "gemv"
                                : plan.mma == MmaKind::warpgroup ? "wgmma"
                                : plan.mma == MmaKind::warp      ? "mma"
                                                                 : "fma";
  return fmt::format("packed-{} {}x{} warps={} stages={}x{} residents={}{}", kind, tiling.tile_rows,
                     tiling.tile_columns, tiling.threads() / warp_size, tiling.stages,
                     plan.step_chunks, tiling.blocks_per_sm,
                     tiling.split_k > 1 ? fmt::format(" splits={}", tiling.split_k) : "");
}

std::vector<KernelTactic> packed_tactics(const TacticRequest& request) {
  constexpr std::array counts = {1, 2, 3, 5, 10, 24};
  const Gemm gemm = gemm_of(request.schedule, request.region);
  const GemmSizes sizes = sizes_of(gemm, request);
  std::vector<KernelTactic> tactics;
  for (const PackedPlan& plan :
       likeliest_packed_plans(request, gemm, sizes, counts.at(std::clamp(request.effort, 0, 5)))) {
    tactics.push_back(write_packed(request, gemm, sizes, plan));
  }
  return tactics;
}

}  // namespace quench::cuda
