// Writes the Problem that kernels/gemm_problem.cuh declares.

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "cuda/codegen/gemm/chain.h"
#include "cuda/codegen/gemm/packed.h"
#include "cuda/codegen/gemm/plan.h"
#include "cuda/codegen/gemm/prologue.h"
#include "cuda/codegen/gemm/tma.h"
#include "cuda/codegen/gemm/warp.h"
#include "cuda/codegen/kernel_writer.h"
#include "cuda/codegen/wgmma.h"
#include "schedule/moments.h"

namespace quench::cuda {
namespace {

/// As OperandCoord in gemm_problem.cuh.
struct OperandCoord {
  Expr offset;
  Index at;
};

/// Where the elements of an operand lie, over the variables (batch, row) and (k).
struct Addressing {
  OperandCoord row;
  OperandCoord k;
  Shape limits;
};

Expr batch_offset(const Gemm& gemm, const Expr& batch, Expr BatchAxis::*pitch) {
  const Index index = unflatten(batch, gemm.batch_shape());
  Expr offset;
  for (size_t i = 0; i < index.size(); ++i) offset = offset + index[i] * gemm.batch_axes[i].*pitch;
  return offset;
}

/// What differs between plans is the energy of writing and reading shared memory. On an H200, tiles
/// of 128 x 128 and of 128 x 256 that tie in a race are 5 % apart under load. The latter have 1.
double power_factor_of(const GemmPlan& plan, const GemmLayout& layout) {
  const bool keeps_weights = plan.persistent && plan.persistent->stationary_weights;
  const double written =
      (real(layout.a_box_bytes) / layout.a_reuse + (keeps_weights ? 0 : layout.b_box_bytes)) /
      plan.row_bytes / plan.tile_rows / plan.tile_columns;
  const double read = 1.0 / (plan.swapped ? plan.tile_rows : plan.tile_columns);
  return 0.9 + 6.4 * (written + read);
}

class GemmWriter {
 public:
  GemmWriter(KernelWriter& writer, const Region& region, const Gemm& gemm, const GemmSizes& sizes,
             const GemmPlan& plan)
      : region_(region),
        gemm_(gemm),
        sizes_(sizes),
        plan_(plan),
        layout_(layout_of(gemm, sizes, plan)),
        writer_(writer),
        batch_(Expr::variable(0, gemm.batches())),
        row_tiles_(plan.patch ? product(patch_counts(gemm, *plan.patch))
                              : ceil_div(gemm.rows(), plan.tile_rows)) {}

  const Expr& row_tiles() const { return row_tiles_; }

  /// The members of one of the two Problems of a chain. The second's A is in shared memory.
  void write_chained(int barrier_offset) {
    layout_.barrier_offset = barrier_offset;
    add_tiling();
    add_epilogue();
    if (plan_.mma == MmaKind::warp) {
      add_warp_members(writer_, gemm_, sizes_, plan_);
      return add_cp_async_operands();
    }
    add_warpgroup_mma();
    add_tma(plan_.patch.value(), /*loads_a=*/region_.next.has_value());
    add_persistence(plan_.persistent.value());
  }

  void write_all_but_b(const GemmLayout& layout) {
    layout_ = layout;
    add_tiling();
    add_epilogue();
    add_cp_async_operand("A", gemm_.a, addressing_of_a(), false);
  }

  Kernel write() {
    if (region_.prologue) add_prologue(writer_, *region_.prologue, gemm_, plan_);
    add_tiling();
    add_epilogue();
    if (plan_.mma == MmaKind::warp) add_warp_members(writer_, gemm_, sizes_, plan_);
    if (plan_.mma == MmaKind::warpgroup) add_warpgroup_mma();
    if (plan_.patch && plan_.uses_tma()) {
      add_tma(*plan_.patch);
    } else {
      add_cp_async_operands();
    }
    if (plan_.persistent) add_persistence(*plan_.persistent);
    Kernel kernel =
        writer_.finish(entry_point() + "(problem);", plan_.threads(), plan_.blocks_per_sm);
    kernel.cluster[0] = plan_.cluster_splits() * plan_.cluster_rows() * plan_.cluster_columns();
    kernel.grid[0] = gemm_.batches() * ceil_div(row_tiles_, plan_.cluster_rows()) *
                     ceil_div(gemm_.columns, plan_.tile_columns * plan_.cluster_columns()) *
                     kernel.cluster[0];
    if (plan_.persistent) kernel.grid[0] = min(kernel.grid[0], plan_.persistent->blocks);
    kernel.is_reversible = true;
    kernel.shared_bytes = layout_.shared_bytes;
    return kernel;
  }

 private:
  std::string entry_point() {
    switch (plan_.mma) {
      case MmaKind::gemv:
        writer_.include("gemv.cuh");
        return "gemv";
      case MmaKind::simt:
        writer_.include("gemm_mma.cuh");
        return "multistage_gemm<SimtMma>";
      case MmaKind::warp:
        writer_.include(plan_.uses_tma() ? "gemm_mma.cuh" : "gemm_warp.cuh");
        if (plan_.uses_tma()) writer_.include("gemm_tma.cuh");
        return plan_.uses_tma() ? "tma_gemm<WarpMma>" : "warp_gemm";
      case MmaKind::warpgroup:
        break;
    }
    if (plan_.persistent) {
      writer_.include("gemm_persistent.cuh");
      return region_.prologue ? "persistent_gemm<Problem, Prologue>" : "persistent_gemm";
    }
    if (plan_.patch) {
      writer_.include("gemm_tma.cuh");
      return "tma_gemm";
    }
    writer_.include("gemm_wgmma.cuh");
    writer_.include("gemm_multistage.cuh");
    return "multistage_gemm<WarpgroupMma>";
  }

  template <typename T>
  static std::string constant(std::string_view name, T value) {
    return fmt::format("static constexpr {} {} = {};", std::is_same_v<T, bool> ? "bool" : "int",
                       name, value);
  }

  template <typename T>
  void add_constant(std::string_view name, T value) {
    writer_.add_member(constant(name, value));
  }

  void add_method(std::string_view signature, std::string_view value) {
    writer_.add_method(signature, fmt::format("    return {};\n", value));
  }

  std::string list_of(std::string_view type, const std::vector<Expr>& values) {
    std::vector<std::string> texts;
    for (const Expr& value : values) {
      texts.push_back(fmt::format("{}({})", type, writer_.text_of(value)));
    }
    return fmt::format("{{{}}}", fmt::join(texts, ", "));
  }

  /// Whether a block may have more steps than stages.
  bool refills() const {
    return !gemm_.channels.is_constant() || layout_.block_k_steps > plan_.stages;
  }

  void add_tiling() {
    writer_.add_member(fmt::format("using Type = {};", mma_type(gemm_.math)));
    writer_.add_member(fmt::format("using Element = {};",
                                   gemm_.element_bytes() == 4 ? "float" : mma_type(gemm_.math)));
    add_constant("tile_rows", plan_.tile_rows);
    add_constant("tile_columns", plan_.tile_columns);
    add_constant("threads", plan_.threads());
    add_constant("consumer_threads", plan_.consumer_threads);
    add_constant("swapped", plan_.swapped);
    add_constant("row_bytes", plan_.row_bytes);
    add_constant("stages", plan_.stages);
    add_constant("split_k", plan_.cluster_splits());
    add_constant("refills", refills());
    add_raster_order();
    writer_.add_size("batches", gemm_.batches());
    writer_.add_size("rows", gemm_.rows());
    writer_.add_size("row_tiles", row_tiles_);
    writer_.add_size("columns", gemm_.columns);
    writer_.add_size("k_size", gemm_.k_size());
  }

  /// The smaller operand is read again and again, and so should stay in the L2 cache.
  void add_raster_order() {
    constexpr int64_t cached_bytes = 24 << 20;
    const int64_t a_bytes = sizes_.rows * sizes_.channel_bytes;
    const int64_t b_bytes = sizes_.columns * sizes_.k_bytes();
    const bool is_stationary = plan_.persistent && plan_.persistent->stationary_weights;
    const bool rows_first = !is_stationary && a_bytes < b_bytes;
    const int64_t tiles =
        rows_first ? layout_.row_tiles : divide_up(sizes_.columns, plan_.tile_columns);
    // Narrower bands than a wave is tall would read the other operand more often instead.
    constexpr int64_t narrowest_band = 8;
    const int64_t band = std::max(
        divide_up(tiles, std::max<int64_t>(divide_up(std::min(a_bytes, b_bytes), cached_bytes), 1)),
        narrowest_band);
    add_constant("rows_first", rows_first);
    add_constant("band_tiles", band < tiles && !is_stationary ? band : 0);
  }

  void add_persistence(const PersistentPlan& persistent) {
    add_constant("consumer_groups", persistent.consumer_groups);
    add_constant("stationary_weights", persistent.stationary_weights);
    add_constant("consumer_registers",
                 persistent.reallocates_registers ? layout_.consumer_registers : 0);
    add_constant("producer_registers", plan_.producer_registers());
    constexpr int longest_unrolled = 32;
    add_constant("unroll", layout_.a_reuse <= longest_unrolled ? layout_.a_reuse : 1);
    add_fetch_depths();
    add_column_sums(region_.body.column_sums);
  }

  /// How many runs of columns ahead the register epilogue issues its loads. Constants hit in the L1
  /// cache, so beyond one run they get only the registers that the other loads leave.
  void add_fetch_depths() {
    constexpr int for_arithmetic = 20;
    const int runs = plan_.tile_columns / (4 * vector_width_of(sizes_, plan_));
    const int rows = plan_.tile_rows * 4 / plan_.consumer_threads;
    const int fetched = rows * (sizes_.fetched_registers - 1);
    const int constants = sizes_.constant_registers;
    const auto runs_in = [&](int registers, int each) {
      return std::clamp(registers / std::max(each, 1), 0, runs);
    };
    const int room = layout_.spare_registers - for_arithmetic - fetched - constants;
    const int depth = runs_in(room - (room >= fetched + constants ? constants : 0), fetched);
    add_constant("fetch_depth", depth);
    add_constant("constants_depth", runs_in(room - depth * fetched, constants));
  }

  void add_staging() {
    // Two batches are in flight once the accumulators have left the registers. Long code is not
    // repeated as often, for the sake of the compiler's time and the instruction cache.
    const int room =
        (layout_.spare_registers + layout_.accumulator_registers - sizes_.constant_registers) /
        (2 * sizes_.fetched_registers + vector_width_of(sizes_, plan_));
    const int depth = std::clamp(std::min(room, 600 / sizes_.epilogue_instructions), 1, 4);
    add_constant("accumulator_pitch", layout_.accumulator_pitch);
    add_constant("received_offset", layout_.received_offset);
    add_constant("fetch_depth", depth);
    add_constant("goes_down_columns", sizes_.stores_transposed && sizes_.stored_slots == 0);
    const int spare = layout_.spare_registers + (plan_.patch ? 6 : 0) - sizes_.constant_registers;
    add_constant("holds_constants", spare >= 0);
    add_constant("fetches_early", spare >= depth * sizes_.fetched_registers);
  }

  void add_row_sums(std::string_view use, const std::optional<RowSums>& sums) {
    add_constant(fmt::format("{}_slots", use), sums ? sums->slots : 0);
    if (sums) add_method(fmt::format("auto* {}_sums()", use), writer_.pointer_to(sums->buffer));
  }

  void add_column_sums(const std::optional<ColumnSums>& sums) {
    add_constant("column_slots", sums ? sums->slots : 0);
    writer_.add_member(
        fmt::format("static constexpr index_t image_rows = {};", sums ? sums->image_rows : 1));
    if (sums) add_method("float* column_sums()", writer_.pointer_to(sums->buffer));
  }

  void add_moments() {
    const auto* matmul = std::get_if<MatMulTask>(&region_.task);
    add_row_sums("loaded", matmul != nullptr ? matmul->sums_of_a : std::nullopt);
    add_row_sums("stored", region_.body.row_sums);
    add_constant("moments", sizes_.has_moments ? 2 : 0);
    const bool centres = has_moment(region_.body.code, Moment::deviations);
    add_constant("centres_moments", centres);
    if (!centres) return;
    const Strided& a = std::get<MatMulTask>(region_.task).a;
    const Function element = {a.shape, {{.kind = Instruction::Kind::load, .access = access_of(a)}}};
    writer_.add_function("row_elements", element, 1, 8);
  }

  void add_epilogue() {
    const int vector_width = vector_width_of(sizes_, plan_);
    add_constant("vector_width", vector_width);
    add_moments();
    add_constant("barrier_offset", layout_.barrier_offset);
    if (!plan_.persistent) add_staging();
    std::optional<ForwardedStore> forwarded;
    if (const std::optional<NextProduct>& next = region_.next) {
      forwarded = {next->store, next->task.a.shape[1] == region_.body.columns ? 1 : 2,
                   next->is_stored};
    }
    writer_.add_epilogue(region_.body, vector_width, /*hoists_constants=*/true, {}, forwarded);

    const Expr column = Expr::variable(1, gemm_.columns);
    add_method("index_t result_column(index_t i0, index_t i1)",
               writer_.text_of(gemm_.grouped ? batch_ * gemm_.columns + column : column));
    add_result_row();
  }

  /// From (batch, row tile, row in the tile); -1 if there is no such row.
  void add_result_row() {
    const Expr tile = Expr::variable(1, row_tiles_);
    const Expr row = Expr::variable(2, plan_.tile_rows);
    Index index = {tile * plan_.tile_rows + row};
    Shape shape = {gemm_.rows()};
    Guard guard;
    if (plan_.patch) {
      const Dims& extents = plan_.patch->extents;
      const Expr patch_rows = product(to_shape(extents));
      const Index within = index_in_patch(plan_, Expr::variable(2, patch_rows));
      add_condition(guard, patch_rows - 1 - row);
      index = unflatten(tile, patch_counts(gemm_, *plan_.patch));
      for (size_t i = 0; i < index.size(); ++i) index[i] = index[i] * extents[i] + within[i];
      shape = gemm_.row_shape();
    }
    for (size_t i = 0; i < index.size(); ++i) add_condition(guard, shape[i] - 1 - index[i]);
    std::string exists = "true";
    for (const Expr& condition : guard)
      exists += fmt::format(" & ({} >= 0)", writer_.text_of(condition));
    const Expr result = flatten(index, shape) + (gemm_.grouped ? 0 : batch_ * gemm_.rows());
    add_method("index_t result_row(index_t i0, index_t i1, index_t i2)",
               fmt::format("{} ? {} : -1", exists, writer_.text_of(result)));
  }

  void add_warpgroup_mma() {
    add_wgmma(writer_, "multiply",
              {.math = gemm_.math,
               .width = plan_.swapped ? plan_.tile_rows : plan_.tile_columns,
               .weights_on_left = plan_.swapped});
    add_constant("promotion_steps", layout_.promotion_steps);
    const Expr slab = Expr::variable(0, plan_.tile_rows / plan_.slab_rows());
    add_offset("slab_offset", offset_in_stage(gemm_, plan_, slab * plan_.slab_rows(), 0));
    add_constant("a_group_bytes", offset_in_stage(gemm_, plan_, 8, 0).constant());
  }

  void add_offset(std::string_view name, const Expr& offset) {
    writer_.add_member(fmt::format("static QUENCH_INLINE int {}(int i0) {{ return {}; }}", name,
                                   writer_.text_of(offset)));
  }

  Addressing addressing_of_a() const {
    const Index row = unflatten(Expr::variable(1, gemm_.rows()), gemm_.row_shape());
    const Expr k = Expr::variable(0, gemm_.k_size());
    const bool windowed = sizes_.window > 1;
    const Index position =
        unflatten(windowed ? floor_div(k, gemm_.channels) : 0, gemm_.window_shape());
    Addressing a;
    a.row.offset = gemm_.a.offset + batch_offset(gemm_, batch_, &BatchAxis::a_pitch);
    a.k.offset = (windowed ? mod(k, gemm_.channels) : k) * gemm_.a.channel_pitch;
    for (size_t i = 0; i < row.size(); ++i) {
      const RowAxis& axis = gemm_.row_axes[i];
      const Expr first = row[i] * axis.stride - axis.pad;
      const Expr shift = position[i] * axis.dilation;
      a.row.offset = a.row.offset + first * axis.pitch;
      a.k.offset = a.k.offset + shift * axis.pitch;
      if (!axis.reads_padding()) continue;
      a.row.at.push_back(first);
      a.k.at.push_back(shift);
      a.limits.push_back(axis.input_size);
    }
    return a;
  }

  Addressing addressing_of_b() const {
    Addressing b;
    b.row.offset = gemm_.b.offset + batch_offset(gemm_, batch_, &BatchAxis::b_pitch) +
                   Expr::variable(1, gemm_.columns) * gemm_.column_pitch;
    b.k.offset = Expr::variable(0, gemm_.k_size()) * gemm_.b.channel_pitch;
    return b;
  }

  void add_cp_async_operands() {
    add_constant("through_registers", plan_.through_registers);
    if (plan_.chained_offset) {
      writer_.add_member("struct A { static constexpr bool constant = false; };");
    } else {
      add_cp_async_operand("A", gemm_.a, addressing_of_a(), sizes_.window > 1);
    }
    // Every block reads the same few lines of small weights, which the L2 cache would serialise.
    constexpr int64_t small_weights = 16 << 10;
    add_cp_async_operand("B", gemm_.b, addressing_of_b(),
                         sizes_.columns * sizes_.k_bytes() <= small_weights);
  }

  void add_cp_async_operand(std::string_view name, const GemmOperand& operand,
                            const Addressing& addressing, bool overlaps) {
    const size_t axes = addressing.limits.size();
    const Expr pitch = stride_of(addressing.row.offset, 1).value_or(0);
    const bool has_pitch = pitch.is_constant() && std::in_range<int>(pitch.constant());
    writer_.add_member(fmt::format(
        "struct {} {{ {} {} {} {} {} {} }};", name, constant("constant", operand.is_constant()),
        constant("row_pitch", has_pitch ? std::max<int64_t>(pitch.constant(), 0) : 0),
        constant("piece_bytes", operand.piece_bytes), constant("axes", axes),
        constant("rows_adjacent", operand.rows_adjacent), constant("reused", overlaps)));
    add_method(
        fmt::format("const Element* data({})", name),
        fmt::format("reinterpret_cast<const Element*>({})", writer_.pointer_to(operand.buffer)));
    const auto add_coord = [&](std::string_view method, std::string_view more,
                               const OperandCoord& coord) {
      add_method(fmt::format("OperandCoord<index_t, {}> {}({}{})", axes, method, name, more),
                 fmt::format("{{index_t({}), {}}}", writer_.text_of(coord.offset),
                             list_of("index_t", coord.at)));
    };
    add_coord("row_coord", ", index_t i0, index_t i1", addressing.row);
    add_coord("k_coord", ", index_t i0", addressing.k);
    add_coord("limits", "", {0, addressing.limits});
  }

  void add_tma(const Patch& patch, bool loads_a = true) {
    const Expr step = Expr::variable(2, layout_.k_steps);
    if (loads_a) {
      add_tma_operand("A", gemm_.a, layout_.a_box_bytes, layout_.a_stage_bytes,
                      tma_operand_a(gemm_, plan_, batch_, Expr::variable(1, row_tiles_), step));
    }
    const Expr column = Expr::variable(1, gemm_.columns);
    add_tma_operand(
        "B", gemm_.b, layout_.b_box_bytes, layout_.b_stage_bytes,
        plan_.persistent
            ? tma_operand_permuted_b(gemm_, plan_, vector_width_of(sizes_, plan_), column, step)
            : tma_operand_b(gemm_, plan_, batch_, column, step));
    const int64_t used_bytes = divide_up(sizes_.channel_bytes, 32) * 32;
    add_constant("k_steps", layout_.k_steps);
    add_constant("whole_k_steps", used_bytes / plan_.row_bytes * sizes_.window);
    add_constant("last_bytes", used_bytes % plan_.row_bytes);
    add_constant("block_k_steps", layout_.block_k_steps);
    add_constant("a_reuse", layout_.a_reuse);
    add_constant("a_stages", layout_.a_stages);
    const Expr position = patch.group_axis ? Expr::variable(0, sizes_.window) : 0;
    add_offset("window_offset", offset_in_stage(gemm_, plan_, 0, position));
    if (plan_.persistent) return;
    // Where each wgmma is short, the address arithmetic between them shows unless unrolling folds
    // it.
    const bool is_short = plan_.tile_rows * plan_.tile_columns * plan_.row_bytes <= 8192 * 128 &&
                          (plan_.split_k == 1 || used_bytes % plan_.row_bytes == 0);
    add_constant("unroll", is_short && layout_.block_k_steps <= 32 ? layout_.block_k_steps : 1);
    // The weights should stay in the L2 cache until they are needed.
    constexpr int64_t most_prefetched = 16 << 20;
    add_constant("prefetches_weights",
                 gemm_.b.is_constant() && refills() &&
                     sizes_.batches * sizes_.columns * sizes_.k_bytes() <= most_prefetched);
  }

  void add_tma_operand(std::string_view name, const GemmOperand& operand, int box_bytes,
                       int stage_bytes, const TmaOperand& tma) {
    writer_.add_member(fmt::format(
        "struct {} {{ {} {} {} {} }};", name, constant("constant", operand.is_constant()),
        constant("multicast", plan_.multicast() == (name == "A" ? Multicast::a : Multicast::b)),
        constant("box_bytes", box_bytes), constant("stage_bytes", stage_bytes)));
    add_method(
        fmt::format("TmaBox<{}> box({}, index_t i0, index_t i1, index_t i2)", tma.corner.size(),
                    name),
        fmt::format("{{{}, {}}}", writer_.add_tensor_map(tma.map), list_of("int", tma.corner)));
  }

  const Region& region_;
  const Gemm& gemm_;
  const GemmSizes& sizes_;
  const GemmPlan& plan_;
  GemmLayout layout_;
  KernelWriter& writer_;
  Expr batch_;
  Expr row_tiles_;
};

}  // namespace

KernelTactic write_gemm(const TacticRequest& request, const Gemm& gemm, const GemmSizes& sizes,
                        const GemmPlan& plan) {
  KernelWriter writer(request.schedule, request.region);
  KernelTactic tactic = {to_string(plan),
                         {GemmWriter(writer, request.region, gemm, sizes, plan).write()}};
  if (plan.mma == MmaKind::warpgroup && sizes.is_large(request.gpu)) {
    tactic.power_factor = power_factor_of(plan, layout_of(gemm, sizes, plan));
  }
  if (plan.split_k > plan.cluster_splits()) add_sum_of_splits(tactic, writer, gemm, sizes, plan);
  return tactic;
}

void write_all_but_b(KernelWriter& writer, const Region& region, const Gemm& gemm,
                     const GemmSizes& sizes, const GemmPlan& plan, const GemmLayout& layout) {
  GemmWriter(writer, region, gemm, sizes, plan).write_all_but_b(layout);
}

KernelTactic write_chain(const TacticRequest& request, const GemmChain& chain,
                         const ChainPlan& plan) {
  KernelWriter writer(request.schedule, request.region);
  const bool is_portable = plan.first.mma == MmaKind::warp;
  writer.include(is_portable ? "gemm_warp_chain.cuh" : "gemm_chain.cuh");
  GemmWriter first(writer, request.region, chain.first, chain.first_sizes, plan.first);
  first.write_chained(plan.barrier_offset);
  writer.add_constant("weights_stage_bytes", plan.weights_stage_bytes);
  writer.end_part("First");
  GemmWriter(writer, chain.second_region, chain.second, chain.second_sizes, plan.second)
      .write_chained(plan.barrier_offset);
  writer.end_part("Second");
  Kernel kernel = writer.finish(fmt::format("{}(First{{problem}}, Second{{problem}});",
                                            is_portable ? "chained_warp_gemm" : "chained_gemm"),
                                plan.first.threads(), plan.first.blocks_per_sm);
  kernel.grid[0] =
      is_portable ? first.row_tiles() : min(first.row_tiles(), request.gpu.multiprocessors);
  kernel.is_reversible = true;
  kernel.shared_bytes = plan.shared_bytes();
  return {plan.name(), {std::move(kernel)}, 0};
}

std::vector<KernelTactic> gemm_tactics(const TacticRequest& request) {
  // Compiling candidates is most of the time of a build.
  constexpr std::array counts = {1, 2, 3, 5, 10, 24};
  const Gemm gemm = gemm_of(request.schedule, request.region);
  const GemmSizes sizes = sizes_of(gemm, request);
  std::vector<KernelTactic> tactics;
  // The estimate cannot tell a few percent, which in a large product are worth more candidates.
  const bool is_large = request.effort > 0 && sizes.is_large(request.gpu);
  const int count = request.region.prologue
                        ? std::max(request.effort, 1)
                        : counts.at(std::clamp(request.effort, 0, 5)) * (is_large ? 2 : 1);
  for (const GemmPlan& plan : likeliest_plans(gemm, sizes, request.gpu, count)) {
    if (!request.wants(to_string(plan))) continue;
    tactics.push_back(write_gemm(request, gemm, sizes, plan));
  }
  return tactics;
}

}  // namespace quench::cuda
