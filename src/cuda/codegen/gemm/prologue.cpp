// Writes what kernels/gemm_prologue.cuh needs.

#include "cuda/codegen/gemm/prologue.h"

#include <cmath>

#include "cuda/codegen/gemm/tma.h"

namespace quench::cuda {
namespace {

double least_cycles(const Gemm& gemm, const GemmSizes& sizes, const Gpu& gpu) {
  const std::vector<GemmPlan> best = likeliest_plans(gemm, sizes, gpu, 1);
  return best.empty() ? INFINITY : estimate_cycles(gemm, sizes, best[0], gpu);
}

/// The pixels of a stage along each row axis.
Shape stage_shape(const Gemm& gemm, const GemmPlan& plan) {
  Shape shape;
  for (size_t i = 0; i < gemm.row_axes.size(); ++i) {
    const int64_t extent = plan.patch.value().extents[i];
    shape.emplace_back(plan.has_halo() ? gemm.row_axes[i].span(extent) : extent);
  }
  return shape;
}

/// Whether the patches of some axis may cross from one image to the next.
bool tiles_span_images(const Prologue& prologue, const Gemm& gemm, const Shape& stage) {
  if (prologue.body.rows == 1) return false;
  for (size_t i = 0; i < stage.size(); ++i) {
    const RowAxis& axis = gemm.row_axes[i];
    const Expr& outer_pitch = i == 0 ? Expr() : gemm.row_axes[i - 1].pitch;
    const bool is_within = i > 0 && exact_div(prologue.image_pitch, outer_pitch).has_value();
    const bool is_aligned = axis.window == 1 && axis.pad == 0 &&
                            exact_div(prologue.image_pitch, stage[i] * axis.stride * axis.pitch);
    if (!is_within && !is_aligned && stage[i] != 1) return true;
  }
  return false;
}

}  // namespace

bool is_worth_a_prologue(const TacticRequest& request) {
  const Gemm gemm = gemm_of(request.schedule, request.region);
  if (gemm.math != Math::f16 && gemm.math != Math::bf16) return false;
  GemmSizes sizes = sizes_of(gemm, request);
  // A pass over a tensor that stays in the L2 cache is about as quick as a prologue's first stage.
  const int64_t bytes = sizes.rows * sizes.channel_bytes;
  if (4 * bytes < request.gpu.l2_bytes) return false;
  const double together = least_cycles(gemm, sizes, request.gpu);
  sizes.prologue_instructions = 0;
  constexpr double copied_bytes_per_cycle = 7;  // By one multiprocessor.
  const double pass = real(bytes) / (copied_bytes_per_cycle * request.gpu.multiprocessors);
  return together < least_cycles(gemm, sizes, request.gpu) + pass;
}

void add_prologue(KernelWriter& writer, const Prologue& prologue, const Gemm& gemm,
                  const GemmPlan& plan) {
  writer.add_epilogue(prologue.body, widest_access / gemm.element_bytes(),
                      /*hoists_constants=*/true, {}, ForwardedStore());
  writer.end_part("Prologue");

  const Shape stage = stage_shape(gemm, plan);
  const Shape counts = patch_counts(gemm, plan.patch.value());
  const Index tile = unflatten(Expr::variable(0, product(counts)), counts);
  const Index within = unflatten(Expr::variable(1, product(stage)), stage);
  std::string exists = fmt::format("(i1 < {})", product(stage));
  Expr offset;
  Expr first_offset;
  for (size_t i = 0; i < stage.size(); ++i) {
    const RowAxis& axis = gemm.row_axes[i];
    const Expr corner = tile[i] * plan.patch.value().extents[i] * axis.stride - axis.pad;
    const Expr at = corner + within[i] * axis.stride;
    Guard bounds;
    add_bounds(bounds, at, axis.input_size);
    for (const Expr& bound : bounds) exists += fmt::format(" & ({} >= 0)", writer.text_of(bound));
    offset = offset + at * axis.pitch;
    first_offset = first_offset + min(max(corner, 0), axis.input_size - 1) * axis.pitch;
  }
  const auto image_at = [&](const Expr& place) {
    return writer.text_of(prologue.body.rows == 1 ? 0 : floor_div(place, prologue.image_pitch));
  };
  const bool spans = tiles_span_images(prologue, gemm, stage);
  writer.add_constant("prologue_registers", prologue_registers);
  writer.add_constant("input_channels", gemm.channels.constant());
  writer.add_constant("stage_rows", product(stage).constant());
  writer.add_constant("tiles_span_images", spans ? 1 : 0);
  writer.add_method(
      "index_t image_of(index_t i0, index_t i1)",
      fmt::format("    return {} ? {} : -1;\n", exists, image_at(spans ? offset : first_offset)));
  writer.add_method("index_t first_image(index_t i0)",
                    fmt::format("    return {};\n", image_at(first_offset)));
}

}  // namespace quench::cuda
