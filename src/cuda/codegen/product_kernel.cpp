// Writes the Problem that the templates of kernels/product_*.cuh expect.

#include <fmt/format.h>

#include <algorithm>

#include "cuda/codegen/kernel_writer.h"
#include "cuda/codegen/product_boxes.h"
#include "cuda/codegen/product_plan.h"
#include "schedule/moments.h"

namespace quench::cuda {
namespace {

using Core = ProductPlan::Core;

/// As Place in product_gather.cuh.
struct Place {
  Expr offset;
  Index at;
};

/// Where the elements of an operand lie, over the variables (batch, row) and (depth).
struct Addressing {
  Place row;
  Place depth;
  Shape limits;
};

Expr batch_offset(const Product& product, const Expr& batch, Expr BatchAxis::*pitch) {
  const Index index = unflatten(batch, product.batch_shape());
  Expr offset;
  for (size_t i = 0; i < index.size(); ++i)
    offset = offset + index[i] * product.batch_axes[i].*pitch;
  return offset;
}

class ProductWriter {
 public:
  ProductWriter(const TacticRequest& request, const Product& product, const ProductSizes& sizes,
                const ProductPlan& plan)
      : request_(request),
        product_(product),
        sizes_(sizes),
        plan_(plan),
        layout_(layout_of(product, sizes, plan)),
        writer_(request.schedule, request.region),
        batch_(Expr::variable(0, product.batches())),
        row_tiles_(plan.patch ? quench::product(patch_counts(product, *plan.patch))
                              : ceil_div(product.rows(), plan.tile_rows)) {}

  Kernel write() {
    add_tiling();
    add_epilogue();
    if (plan_.core == Core::warp) {
      add_constant("warp_rows", warp_tile(plan_).first);
      add_constant("warp_columns", warp_tile(plan_).second);
    }
    if (plan_.core == Core::warpgroup) add_wgmma();
    if (plan_.patch) {
      add_boxes(*plan_.patch);
    } else {
      add_gathered_operand("A", product_.a, addressing_of_a(), sizes_.window > 1);
      // Every block wants the same few lines of small weights, and the L2 cache serves them in
      // turn.
      constexpr int64_t small_weights = 16 << 10;
      add_gathered_operand("B", product_.b, addressing_of_b(),
                           sizes_.columns * sizes_.depth_bytes() <= small_weights);
    }
    if (plan_.streaming) add_streaming(*plan_.streaming);
    Kernel kernel = writer_.finish(entry_point() + "(problem);", plan_.threads(), plan_.residents);
    kernel.grid[0] = product_.batches() * row_tiles_ *
                     ceil_div(product_.columns, plan_.tile_columns) * plan_.splits;
    if (plan_.streaming) kernel.grid[0] = min(kernel.grid[0], plan_.streaming->blocks);
    kernel.cluster[0] = plan_.splits;
    kernel.is_reversible = true;
    kernel.shared_bytes = layout_.shared_bytes;
    return kernel;
  }

 private:
  std::string entry_point() {
    switch (plan_.core) {
      case Core::thin:
        writer_.include("product_thin.cuh");
        return "thin_product";
      case Core::scalar:
      case Core::warp:
        writer_.include("product_cores.cuh");
        return plan_.core == Core::warp ? "gathered_product<WarpCore>"
                                        : "gathered_product<ScalarCore>";
      case Core::warpgroup:
        break;
    }
    if (plan_.streaming) {
      writer_.include("product_stream.cuh");
      return "streamed_product";
    }
    writer_.include("product_hopper.cuh");
    if (plan_.patch) return "boxed_product";
    writer_.include("product_gather.cuh");
    return "gathered_product<WarpgroupCore>";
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

  std::string_view math_type() const {
    constexpr std::array names = {"float", "tf32", "f16", "bf16", "signed char", "unsigned char"};
    return names.at(static_cast<size_t>(product_.math));
  }

  /// Whether a block may have more steps than stages.
  bool refills() const {
    return !product_.channels.is_constant() || layout_.block_steps > plan_.stages;
  }

  void add_tiling() {
    writer_.add_member(fmt::format("using Type = {};", math_type()));
    writer_.add_member(
        fmt::format("using Element = {};", product_.element_bytes() == 4 ? "float" : math_type()));
    add_constant("tile_rows", plan_.tile_rows);
    add_constant("tile_columns", plan_.tile_columns);
    add_constant("threads", plan_.threads());
    add_constant("workers", plan_.workers);
    add_constant("swapped", plan_.swapped);
    add_constant("row_bytes", plan_.row_bytes);
    add_constant("stages", plan_.stages);
    add_constant("splits", plan_.splits);
    add_constant("refills", refills());
    add_constant("rows_first",
                 !(plan_.streaming && plan_.streaming->keeps_weights) &&
                     sizes_.rows * sizes_.channel_bytes < sizes_.columns * sizes_.depth_bytes());
    writer_.add_size("batches", product_.batches());
    writer_.add_size("rows", product_.rows());
    writer_.add_size("row_tiles", row_tiles_);
    writer_.add_size("columns", product_.columns);
    writer_.add_size("depth", product_.depth());
  }

  void add_streaming(const Streaming& streaming) {
    add_constant("teams", streaming.teams);
    add_constant("keeps_weights", streaming.keeps_weights);
    add_constant("worker_registers", streaming.lends_registers ? layout_.worker_registers : 0);
    add_constant("copier_registers", copier_registers);
    constexpr int longest_unrolled = 32;
    add_constant("unroll", layout_.reuse <= longest_unrolled ? layout_.reuse : 1);
    add_fetch_depths();
  }

  /// The loads for this many runs of columns are in flight, beside those of the run at hand.
  /// Constants come from the L1 cache, so beyond one run they get only what the others leave.
  void add_fetch_depths() {
    constexpr int for_arithmetic = 20;
    const int runs = plan_.tile_columns / (4 * lanes_of(sizes_, plan_));
    const int rows = plan_.tile_rows * 4 / plan_.workers;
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
    // Two batches are in flight once the sums have left the registers. Long code is not repeated
    // as often, for the sake of the compiler's time and the instruction cache.
    const int room = (layout_.spare_registers + layout_.sum_registers - sizes_.constant_registers) /
                     (2 * sizes_.fetched_registers + lanes_of(sizes_, plan_));
    const int depth = std::clamp(std::min(room, 600 / sizes_.epilogue_instructions), 1, 4);
    add_constant("sums_pitch", layout_.sums_pitch);
    add_constant("received_offset", layout_.received_offset);
    add_constant("fetch_depth", depth);
    const int spare = layout_.spare_registers + (plan_.patch ? 6 : 0) - sizes_.constant_registers;
    add_constant("holds_constants", spare >= 0);
    add_constant("fetches_early", spare >= depth * sizes_.fetched_registers);
  }

  void add_moments() {
    add_constant("moments", sizes_.has_moments ? 2 : 0);
    const bool centres = has_moment(request_.region.body.code, Moment::deviations);
    add_constant("centres_moments", centres);
    if (!centres) return;
    const Strided& a = std::get<MatMulTask>(request_.region.task).a;
    const Function element = {a.shape, {{.kind = Instruction::Kind::load, .access = access_of(a)}}};
    writer_.add_function("row_elements", element, 1, 8);
  }

  void add_epilogue() {
    const int lanes = lanes_of(sizes_, plan_);
    add_constant("lanes", lanes);
    add_moments();
    add_constant("barrier_offset", layout_.barrier_offset);
    if (!plan_.streaming) add_staging();
    writer_.add_epilogue(request_.region.body, lanes, /*hoists_constants=*/true);

    const Expr column = Expr::variable(1, product_.columns);
    add_method("index_t result_column(index_t i0, index_t i1)",
               writer_.text_of(product_.grouped ? batch_ * product_.columns + column : column));
    add_result_row();
  }

  /// From (batch, row tile, row in the tile); -1 if there is no such row.
  void add_result_row() {
    const Expr tile = Expr::variable(1, row_tiles_);
    const Expr row = Expr::variable(2, plan_.tile_rows);
    Index index = {tile * plan_.tile_rows + row};
    Shape shape = {product_.rows()};
    Guard guard;
    if (plan_.patch) {
      const Dims& extents = plan_.patch->extents;
      const Expr patch_rows = product(to_shape(extents));
      const Index within = place_in_patch(plan_, Expr::variable(2, patch_rows));
      add_condition(guard, patch_rows - 1 - row);
      index = unflatten(tile, patch_counts(product_, *plan_.patch));
      for (size_t i = 0; i < index.size(); ++i) index[i] = index[i] * extents[i] + within[i];
      shape = product_.row_shape();
    }
    for (size_t i = 0; i < index.size(); ++i) add_condition(guard, shape[i] - 1 - index[i]);
    std::string exists = "true";
    for (const Expr& condition : guard)
      exists += fmt::format(" & ({} >= 0)", writer_.text_of(condition));
    const Expr result = flatten(index, shape) + (product_.grouped ? 0 : batch_ * product_.rows());
    add_method("index_t result_row(index_t i0, index_t i1, index_t i2)",
               fmt::format("{} ? {} : -1", exists, writer_.text_of(result)));
  }

  /// Of the sums, the left operand and the right one.
  std::string wgmma_types() const {
    if (!is_integer(product_.math)) return fmt::format("f32.{0}.{0}", math_type());
    if (product_.math == Math::i8) return "s32.s8.s8";
    return plan_.swapped ? "s32.s8.u8" : "s32.u8.s8";
  }

  void add_wgmma() {
    const int width = plan_.swapped ? plan_.tile_rows : plan_.tile_columns;
    std::vector<std::string> operands;
    std::vector<std::string> registers;
    for (int i = 0; i < width / 2; ++i) {
      operands.push_back(fmt::format("%{}", i));
      registers.push_back(fmt::format("\"+{}\"(d[{}])", is_integer(product_.math) ? 'r' : 'f', i));
    }
    // After the operands: add to the sums; and for floats their signs and, for halves, their order.
    const std::string_view flags = is_integer(product_.math)     ? "1"
                                   : product_.math == Math::tf32 ? "1, 1, 1"
                                                                 : "1, 1, 1, 0, 0";
    writer_.add_member(fmt::format(
        "static QUENCH_INLINE void multiply(SumOf<Type> (&d)[{0}], Descriptor left, Descriptor "
        "right) {{ "
        "QUENCH_WGMMA(Type, d, left, right, \"m64n{1}k{2}.{3} {{{4}}}, %{0}, %{5}, {6}\", {7}); }}",
        width / 2, width, 32 / product_.element_bytes(), wgmma_types(), fmt::join(operands, ", "),
        width / 2 + 1, flags, fmt::join(registers, ", ")));

    const Expr slab = Expr::variable(0, plan_.tile_rows / plan_.slab_rows());
    add_offset("slab_offset", offset_in_stage(product_, plan_, slab * plan_.slab_rows(), 0));
    add_constant("a_group_bytes", offset_in_stage(product_, plan_, 8, 0).constant());
  }

  void add_offset(std::string_view name, const Expr& offset) {
    writer_.add_member(fmt::format("static QUENCH_INLINE int {}(int i0) {{ return {}; }}", name,
                                   writer_.text_of(offset)));
  }

  Addressing addressing_of_a() const {
    const Index row = unflatten(Expr::variable(1, product_.rows()), product_.row_shape());
    const Expr k = Expr::variable(0, product_.depth());
    const bool windowed = sizes_.window > 1;
    const Index position =
        unflatten(windowed ? floor_div(k, product_.channels) : 0, product_.window_shape());
    Addressing a;
    a.row.offset = product_.a.offset + batch_offset(product_, batch_, &BatchAxis::a_pitch);
    a.depth.offset = (windowed ? mod(k, product_.channels) : k) * product_.a.channel_pitch;
    for (size_t i = 0; i < row.size(); ++i) {
      const RowAxis& axis = product_.row_axes[i];
      const Expr first = row[i] * axis.stride - axis.pad;
      const Expr shift = position[i] * axis.dilation;
      a.row.offset = a.row.offset + first * axis.pitch;
      a.depth.offset = a.depth.offset + shift * axis.pitch;
      if (!axis.reads_padding()) continue;
      a.row.at.push_back(first);
      a.depth.at.push_back(shift);
      a.limits.push_back(axis.input_size);
    }
    return a;
  }

  Addressing addressing_of_b() const {
    Addressing b;
    b.row.offset = product_.b.offset + batch_offset(product_, batch_, &BatchAxis::b_pitch) +
                   Expr::variable(1, product_.columns) * product_.column_pitch;
    b.depth.offset = Expr::variable(0, product_.depth()) * product_.b.channel_pitch;
    return b;
  }

  void add_gathered_operand(std::string_view name, const ProductOperand& operand,
                            const Addressing& addressing, bool overlaps) {
    const size_t axes = addressing.limits.size();
    writer_.add_member(fmt::format(
        "struct {} {{ {} {} {} {} {} }};", name, constant("constant", operand.is_constant()),
        constant("piece_bytes", operand.piece_bytes), constant("axes", axes),
        constant("rows_adjacent", operand.rows_adjacent), constant("reused", overlaps)));
    add_method(
        fmt::format("const Element* data({})", name),
        fmt::format("reinterpret_cast<const Element*>({})", writer_.pointer_to(operand.buffer)));
    const auto add_place = [&](std::string_view method, std::string_view more, const Place& place) {
      add_method(fmt::format("Place<index_t, {}> {}({}{})", axes, method, name, more),
                 fmt::format("{{index_t({}), {}}}", writer_.text_of(place.offset),
                             list_of("index_t", place.at)));
    };
    add_place("row_place", ", index_t i0, index_t i1", addressing.row);
    add_place("depth_place", ", index_t i0", addressing.depth);
    add_place("limits", "", {0, addressing.limits});
  }

  void add_boxes(const Patch& patch) {
    const Expr step = Expr::variable(2, layout_.steps);
    add_boxed_operand("A", product_.a, layout_.a_box_bytes, layout_.a_stage_bytes,
                      boxed_a(product_, plan_, batch_, Expr::variable(1, row_tiles_), step));
    const Expr column = Expr::variable(1, product_.columns);
    add_boxed_operand("B", product_.b, layout_.b_box_bytes, layout_.b_stage_bytes,
                      plan_.streaming
                          ? shuffled_b(product_, plan_, lanes_of(sizes_, plan_), column, step)
                          : boxed_b(product_, plan_, batch_, column, step));
    const int64_t used_bytes = divide_up(sizes_.channel_bytes, 32) * 32;
    add_constant("steps", layout_.steps);
    add_constant("whole_steps", used_bytes / plan_.row_bytes * sizes_.window);
    add_constant("last_bytes", used_bytes % plan_.row_bytes);
    add_constant("block_steps", layout_.block_steps);
    add_constant("reuse", layout_.reuse);
    add_constant("a_stages", layout_.a_stages);
    const Expr position = patch.group_axis ? Expr::variable(0, sizes_.window) : 0;
    add_offset("window_offset", offset_in_stage(product_, plan_, 0, position));
    if (plan_.streaming) return;
    // Where products are short, the arithmetic between them shows unless the compiler does it.
    const bool is_short = plan_.tile_rows * plan_.tile_columns * plan_.row_bytes <= 8192 * 128 &&
                          (plan_.splits == 1 || used_bytes % plan_.row_bytes == 0);
    add_constant("unroll", is_short && layout_.block_steps <= 32 ? layout_.block_steps : 1);
    // The weights should stay in the L2 cache until they are needed.
    constexpr int64_t most_prefetched = 16 << 20;
    add_constant("prefetches_weights",
                 product_.b.is_constant() && refills() &&
                     sizes_.batches * sizes_.columns * sizes_.depth_bytes() <= most_prefetched);
  }

  void add_boxed_operand(std::string_view name, const ProductOperand& operand, int box_bytes,
                         int stage_bytes, const BoxedOperand& boxed) {
    writer_.add_member(
        fmt::format("struct {} {{ {} {} {} }};", name, constant("constant", operand.is_constant()),
                    constant("box_bytes", box_bytes), constant("stage_bytes", stage_bytes)));
    add_method(
        fmt::format("Box<{}> box({}, index_t i0, index_t i1, index_t i2)", boxed.corner.size(),
                    name),
        fmt::format("{{{}, {}}}", writer_.add_tensor_map(boxed.map), list_of("int", boxed.corner)));
  }

  const TacticRequest& request_;
  const Product& product_;
  const ProductSizes& sizes_;
  const ProductPlan& plan_;
  ProductLayout layout_;
  KernelWriter writer_;
  Expr batch_;
  Expr row_tiles_;
};

}  // namespace

KernelTactic write_product(const TacticRequest& request, const Product& product,
                           const ProductSizes& sizes, const ProductPlan& plan) {
  return {to_string(plan), {ProductWriter(request, product, sizes, plan).write()}, 0};
}

std::vector<KernelTactic> product_tactics(const TacticRequest& request) {
  // Compiling candidates is most of the time of a build.
  constexpr std::array counts = {1, 2, 3, 5, 10, 24};
  const Product product = product_of(request.schedule, request.region);
  const ProductSizes sizes = sizes_of(product, request);
  std::vector<KernelTactic> tactics;
  for (const ProductPlan& plan :
       likeliest_plans(product, sizes, request.gpu, counts.at(std::clamp(request.effort, 0, 5)))) {
    tactics.push_back(write_product(request, product, sizes, plan));
  }
  return tactics;
}

}  // namespace quench::cuda
