// Plans and writes kernels/attention_pipelined.cuh.

#include <cmath>
#include <optional>

#include "cuda/codegen/attention/attention.h"
#include "cuda/codegen/sizing.h"
#include "cuda/codegen/vector_lowering.h"
#include "cuda/codegen/wgmma.h"

namespace quench::cuda {
namespace {

constexpr int half_bytes = 2;
constexpr int widest_wgmma = 256;

struct PipelinedLayout {
  int query_groups = 2;
  int kv_splits = 1;
  int tile_keys = 128;
  int blocks_per_sm = 1;
  int stages = 2;
  int query_stages = 2;
  bool takes_turns = false;

  int consumer_groups() const { return query_groups * kv_splits; }
  int block_queries() const { return 64 * query_groups; }
  int stage_keys() const { return tile_keys * kv_splits; }
  /// With one consumer group there are no registers worth moving, and so two helper warps.
  bool reallocates_registers() const { return consumer_groups() > 1; }
  int threads() const { return 128 * consumer_groups() + (reallocates_registers() ? 128 : 64); }
  int producer_registers() const { return consumer_groups() == 2 ? 40 : 32; }
  int scheduler_warps() const {
    return static_cast<int>(divide_up(threads() / warp_size * blocks_per_sm, 4));
  }
  int first_registers() const { return std::min(512 / scheduler_warps() / 8 * 8, 248); }
  int consumer_registers() const {
    if (!reallocates_registers()) return first_registers();
    return (first_registers() * scheduler_warps() - producer_registers()) / consumer_groups() / 8 *
           8;
  }
};

/// Of the panels of a tile: the wider swizzle, unless half of the last panel would be empty.
int panel_row_bytes(int bytes) { return divide_up(bytes, 64) % 2 == 0 ? 128 : 64; }
int padded_row_bytes(int bytes) { return static_cast<int>(divide_up(bytes, 64)) * 64; }

/// The elements between the rows of an access over this shape, if TMA can load them.
std::optional<int> tma_pitch(const Access& access, const Shape& shape, DType dtype) {
  const int vector_width = widest_access / static_cast<int>(byte_size(dtype));
  constexpr int64_t longest_pitch = 1 << 20;
  const Expr pitch = stride_of(access.offset, Attention::row_axis).value_or(0);
  if (!access.guard.empty() || stride_of(access.offset, Attention::column_axis) != Expr(1) ||
      widest_vector(access, Attention::column_axis, shape.back(), vector_width) != vector_width ||
      !pitch.is_constant() || pitch.constant() <= 0 || pitch.constant() > longest_pitch) {
    return std::nullopt;
  }
  return static_cast<int>(pitch.constant());
}

DType type_of(const Attention& attention, const Access& access) {
  return attention.request.schedule.buffers[access.buffer].dtype;
}

bool is_tma_operand(const Attention& attention, const Function& operand, Math math) {
  const std::optional<Access> load = as_load(operand);
  return load && type_of(attention, *load) == operand_type(math, 0) &&
         tma_pitch(*load, operand.shape, type_of(attention, *load));
}

/// How the queries multiply the keys.
Math key_math_of(const Attention& attention) {
  const bool is_fp8 =
      attention.math != Math::tf32 && is_tma_operand(attention, attention.q, Math::e4m3);
  return is_fp8 ? Math::e4m3 : attention.math;
}

/// The first load of the bias that has a float for each score, if TMA can stage it.
const Instruction* staged_bias_of(const Attention& attention) {
  const Function& bias = attention.bias;
  if (attention.bias_kind != BiasKind::by_score || !attention.keys.is_constant()) return nullptr;
  const auto found = std::ranges::find_if(bias.code, [&](const Instruction& step) {
    if (step.kind != Instruction::Kind::load || step.access.offset.variable_mask() >> 3 != 0) {
      return false;
    }
    const DType dtype = type_of(attention, step.access);
    return (is_half(dtype) || dtype == DType::f32) && tma_pitch(step.access, bias.shape, dtype);
  });
  return found != bias.code.end() ? &*found : nullptr;
}

/// `void name(batch, row_tile, column_tile, float (&values)[columns / 2])`: a thread's part of 16
/// rows and `columns` columns, in the order of wgmma's accumulators. Both tiles must exist.
/// A `result` instruction stands for what `values` holds on entry.
void add_fragment(KernelWriter& writer, std::string_view name, const Function& function,
                  int columns) {
  VectorLowering lowering(writer);
  IndexLowering& indices = lowering.indices();
  const Shape& shape = function.shape;
  const Expr batch = indices.variable("batch", shape[0]);
  const Expr row = indices.variable("row_tile", ceil_div(shape[1], 16)) * 16 +
                   indices.variable("index_t(threadIdx.x % 32 / 4)", 8);
  const Expr column =
      indices.variable("column_tile", max(ceil_div(shape[2], columns), 1)) * columns +
      indices.variable("index_t(threadIdx.x % 4)", 4) * 2;
  std::vector<ElementIndex> elements;
  for (int i = 0; i < columns / 2; ++i) {
    elements.push_back({{batch},
                        bounded(row + i / 2 % 2 * 8, shape[1]),
                        bounded(column + i / 4 * 8 + i % 2, shape[2])});
  }
  const std::vector<ScalarGraph::Id> values =
      lowering
          .expand(function, elements,
                  [&](int, int element) {
                    return lowering.graph().leaf(fmt::format("values[{}]", element));
                  })
          .values.back();
  std::vector<ScalarGraph::Id> statements;
  for (size_t i = 0; i < values.size(); ++i) {
    statements.push_back(lowering.graph().effect(fmt::format("values[{}] = $", i), {values[i]}));
  }
  Printer code(lowering.graph());
  code.write(statements);
  writer.add_method(
      fmt::format(
          "void {}(index_t batch, index_t row_tile, index_t column_tile, float (&values)[{}])",
          name, columns / 2),
      code.text());
}

class PipelinedPlanner {
 public:
  explicit PipelinedPlanner(const Attention& attention)
      : attention_(attention),
        request_(attention.request),
        batches_(typical(request_, attention.batches)),
        queries_(typical(request_, attention.queries)),
        keys_(typical(request_, attention.keys)),
        key_math_(key_math_of(attention)),
        staged_bias_(staged_bias_of(attention)) {}

  std::vector<KernelTactic> tactics() const {
    std::vector<PipelinedLayout> layouts;
    for (const auto& [groups, splits] :
         {std::pair(1, 1), {2, 1}, {3, 1}, {4, 1}, {1, 2}, {1, 3}, {1, 4}, {2, 2}}) {
      const bool leaves_room =
          batches_ * divide_up(queries_, 64 * int64_t{groups}) <= request_.gpu.multiprocessors;
      // The warps that transpose TF32 come with the second warpgroup.
      if (is_tf32() && groups * splits == 1) continue;
      if (64 * (groups - 1) < queries_ &&
          (splits == 1 || ((leaves_room || is_tf32()) && keys_ > 32 * splits))) {
        add_best_tiles(layouts, groups, splits);
      }
    }
    std::ranges::stable_sort(layouts, {},
                             [&](const PipelinedLayout& each) { return cycles(each); });
    constexpr std::array<size_t, 6> counts = {1, 1, 2, 4, 8, 24};
    layouts.resize(std::min(layouts.size(), counts.at(std::clamp(request_.effort, 0, 5))));
    std::vector<KernelTactic> tactics;
    for (const PipelinedLayout& layout : layouts) tactics.push_back(tactic_for(layout));
    return tactics;
  }

 private:
  /// Of a row.
  int key_bytes() const {
    return static_cast<int>(byte_size(operand_type(key_math_, 0), attention_.key_columns));
  }
  int value_bytes() const { return (is_tf32() ? 4 : half_bytes) * attention_.value_columns; }

  bool is_tf32() const { return attention_.math == Math::tf32; }
  /// As many halves as take the room of so many elements.
  int in_halves(int elements) const { return is_tf32() ? 2 * elements : elements; }
  bool has_one_tile(const PipelinedLayout& layout) const {
    return attention_.keys.range().max <= layout.stage_keys();
  }
  /// Where that fails, mma.sync computes the scores again.
  bool reuses_maxima() const {
    return !attention_.scale_varies_by_key() &&
           (key_math_ != Math::e4m3 || request_.gpu.has_ptx_8_4);
  }
  bool is_scheduled() const {
    return attention_.bias_kind == BiasKind::by_key ||
           attention_.bias_kind == BiasKind::by_position;
  }

  /// The likeliest size of tile for these warpgroups, at each occupancy.
  void add_best_tiles(std::vector<PipelinedLayout>& layouts, int groups, int splits) const {
    for (int blocks_per_sm = groups * splits > 1 ? 1 : 3; blocks_per_sm > 0; --blocks_per_sm) {
      std::vector<PipelinedLayout> fitting;
      for (PipelinedLayout layout = {groups, splits, 32, blocks_per_sm};
           layout.stage_keys() <= widest_wgmma && (layout.tile_keys - 32) * splits < keys_;
           layout.tile_keys += in_halves(16)) {
        // With wide heads the products outlast the softmax, and ping-pong only adds waits.
        layout.takes_turns = layout.consumer_groups() > 1 && keys_ > layout.stage_keys() &&
                             attention_.key_columns + attention_.value_columns < 256;
        if (fits_registers(layout) && fit_stages(layout)) fitting.push_back(layout);
      }
      std::ranges::stable_sort(fitting, {},
                               [&](const PipelinedLayout& each) { return cycles(each); });
      fitting.resize(std::min<size_t>(fitting.size(), request_.effort > 3 ? 3 : 1));
      layouts.insert(layouts.end(), fitting.begin(), fitting.end());
    }
  }

  /// ptxas also wants the registers of any one wgmma within the count that the block starts with.
  bool fits_registers(const PipelinedLayout& layout) const {
    const int widest = std::max(layout.tile_keys, attention_.value_columns) / 2;
    return registers(layout) <= layout.consumer_registers() &&
           widest + 32 <= layout.first_registers();
  }

  int registers(const PipelinedLayout& layout) const {
    const int scores = layout.tile_keys / 2;
    const int loaded = attention_.bias_kind != BiasKind::by_score ? (is_scheduled() ? 4 : 0)
                       : attention_.scale_varies_by_key()         ? scores * 3 / 2
                                                                  : scores;
    const int products = in_halves(scores) / 2 + attention_.value_columns / 2;
    // With one tile, the scores are gone before the output comes.
    constexpr int bookkeeping = 28;
    return bookkeeping + (has_one_tile(layout) ? std::max(scores + loaded + 8, products)
                                               : scores + loaded + products);
  }

  bool fit_stages(PipelinedLayout& layout) const {
    const int room = (request_.gpu.shared_bytes + 1024) / layout.blocks_per_sm - 1024;
    for (const auto& [stages, query_stages] : {std::pair(4, 2), {3, 2}, {2, 2}, {2, 1}}) {
      layout.stages = stages;
      layout.query_stages = query_stages;
      if (shared_bytes(layout) <= room) return true;
    }
    return false;
  }

  // Shared memory holds the tiles, each warp's exchange of results, the splits' partial results,
  // the schedule and the barriers.

  int bias_stages() const { return staged_bias_ != nullptr ? 2 : 0; }
  int staged_bias_bytes() const {
    return staged_bias_ != nullptr
               ? static_cast<int>(byte_size(type_of(attention_, staged_bias_->access)))
               : half_bytes;
  }

  int exchange_offset(const PipelinedLayout& layout) const {
    const int key_pitch = padded_row_bytes(key_bytes());
    const auto bias_bytes =
        static_cast<int>(divide_up(layout.stage_keys() * staged_bias_bytes(), 128)) * 128;
    return layout.block_queries() * (layout.query_stages * key_pitch + bias_stages() * bias_bytes) +
           layout.stages * layout.stage_keys() * (key_pitch + padded_row_bytes(value_bytes()));
  }
  int partials_offset(const PipelinedLayout& layout) const {
    return exchange_offset(layout) + layout.query_groups * 32 * 40 * 4;
  }
  int schedule_offset(const PipelinedLayout& layout) const {
    return partials_offset(layout) + (layout.consumer_groups() - layout.query_groups) * 128 *
                                         (2 * attention_.value_columns + 16);
  }
  int barrier_offset(const PipelinedLayout& layout) const {
    return schedule_offset(layout) + (is_scheduled() ? 4 * (4 * layout.stage_keys() + 8 + 16) : 0);
  }
  int shared_bytes(const PipelinedLayout& layout) const {
    return barrier_offset(layout) + 32 +
           16 * (layout.query_stages + (is_tf32() ? 3 : 2) * layout.stages + bias_stages());
  }

  /// A guess at the busiest multiprocessor's time. For each key a warpgroup needs the tensor cores,
  /// and the special function unit for its exponentials; more warpgroups overlap the two better.
  double cycles(const PipelinedLayout& layout) const {
    const double products = (key_bytes() + value_bytes()) / 64.0;
    const double softmax = attention_.bias_kind == BiasKind::by_score ? 7.5 : 4.5;
    const int64_t blocks = divide_up(queries_, layout.block_queries());
    double tiles = real(divide_up(keys_, layout.stage_keys()));
    if (attention_.bias_kind == BiasKind::by_position) {
      const double diagonal = layout.block_queries() % layout.stage_keys() == 0 ? 0.5 : 1;
      tiles = std::min(tiles, tiles / 2 + diagonal * layout.block_queries() / layout.stage_keys());
    }
    const double all = real(divide_up(batches_ * blocks, request_.gpu.multiprocessors));
    const double resident = std::min<double>(layout.blocks_per_sm, all);
    const double slabs =
        all > 1 ? real(divide_up(queries_, 64)) / real(blocks) : layout.query_groups;
    const double keys = tiles * layout.tile_keys;
    const double ragged = keys_ % layout.stage_keys() != 0 ? 1.02 : 1;
    const double latency = std::ceil(all / resident) * (keys * (products + softmax) + tiles * 380 +
                                                        1500 + 250 * (layout.kv_splits - 1));
    const double throughput =
        all * layout.kv_splits *
        std::max(slabs * (keys * std::max(products, softmax) + tiles * 40 + 300),
                 keys * products * 1.25);
    return ragged * std::cbrt(std::pow(throughput, 3) + std::pow(latency, 3));
  }

  /// The pitch and the map of what TMA loads through the access, in boxes of that many rows.
  void add_tma_operand(KernelWriter& writer, std::string_view name, const Access& access,
                       const Shape& shape, int rows, int row_bytes) const {
    const DType dtype = type_of(attention_, access);
    const int pitch = tma_pitch(access, shape, dtype).value_or(0);
    writer.add_constant(fmt::format("{}_pitch", name), pitch);
    const std::string map = writer.add_tensor_map(address_space_map(
        is_half(dtype)        ? Math::f16
        : dtype != DType::f32 ? Math::e4m3
        : name == "bias"      ? Math::f32
                              : Math::tf32,
        {shape.back(), 1, row_bytes / static_cast<int>(byte_size(dtype))}, {rows, pitch, rows}));
    writer.add_method(fmt::format("const TensorMap* {}_map()", name),
                      fmt::format("    return {};\n", map));
  }

  void add_operand(KernelWriter& writer, std::string_view name, const Function& operand,
                   int rows) const {
    const Access& access = operand.code.back().access;
    writer.add_address(name, access, 3);
    add_tma_operand(writer, name, access, operand.shape, rows,
                    panel_row_bytes(name == "v" ? value_bytes() : key_bytes()));
  }

  void add_biases(KernelWriter& writer, const PipelinedLayout& layout) const {
    attention_.add_bias_facts(writer);
    const int bias_keys = attention_.bias_kind == BiasKind::by_score ? layout.tile_keys : 16;
    writer.add_constant("bias_keys", bias_keys);
    writer.add_function("scale", attention_.scale, Attention::column_axis, 4);
    writer.add_function("bias", attention_.bias, Attention::column_axis, 1);
    writer.add_constant("bias_stages", bias_stages());
    writer.add_constant("staged_bias_bytes", staged_bias_bytes());
    Function bias = attention_.bias;
    if (staged_bias_ != nullptr) {
      const Access& access = staged_bias_->access;
      writer.add_member(
          fmt::format("using StagedBias = {};", storage_type(type_of(attention_, access))));
      writer.add_address("staged_bias", access, 3);
      add_tma_operand(writer, "bias", access, bias.shape, layout.block_queries(), 128);
      bias.code[staged_bias_ - attention_.bias.code.data()] = {.kind = Instruction::Kind::result};
    }
    add_fragment(writer, "bias_fragment", bias, bias_keys);
    if (attention_.scale_varies_by_key()) {
      add_fragment(writer, "scale_fragment", attention_.scale, bias_keys);
    }
  }

  void add_tiling(KernelWriter& writer, const PipelinedLayout& layout) const {
    writer.add_constant("row_tiles", 1);
    writer.add_constant("value_dim", attention_.value_columns);
    writer.add_constant("consumer_groups", layout.consumer_groups());
    writer.add_constant("query_groups", layout.query_groups);
    writer.add_constant("kv_splits", layout.kv_splits);
    writer.add_constant("stage_keys", layout.stage_keys());
    writer.add_constant("partials_offset", partials_offset(layout));
    writer.add_constant("takes_turns", layout.takes_turns ? 1 : 0);
    writer.add_constant("consumer_registers",
                        layout.reallocates_registers() ? layout.consumer_registers() : 0);
    writer.add_constant("producer_registers", layout.producer_registers());
    writer.add_constant("tile_keys", layout.tile_keys);
    writer.add_constant("has_one_tile", has_one_tile(layout) ? 1 : 0);
    writer.add_constant("reuses_maxima", reuses_maxima() ? 1 : 0);
    const Expr& keys = attention_.keys;
    const int64_t in_last = keys.is_constant() && keys.constant() > 0
                                ? (keys.constant() - 1) % layout.stage_keys() + 1
                                : 0;
    writer.add_constant("fewest_last_keys",
                        std::max<int64_t>(in_last - layout.stage_keys() + layout.tile_keys, 0));
    writer.add_constant("has_whole_tiles", in_last == layout.stage_keys() ? 1 : 0);
    writer.add_constant("stages", layout.stages);
    writer.add_constant("query_stages", layout.query_stages);
    writer.add_constant("key_bytes", key_bytes() / attention_.key_columns);
    writer.add_constant("key_row_bytes", panel_row_bytes(key_bytes()));
    writer.add_constant("value_row_bytes",
                        is_tf32() ? value_bytes() : panel_row_bytes(value_bytes()));
    writer.add_constant("exchange_offset", exchange_offset(layout));
    writer.add_constant("schedule_offset", schedule_offset(layout));
    writer.add_constant("barrier_offset", barrier_offset(layout));
  }

  KernelTactic tactic_for(const PipelinedLayout& layout) const {
    KernelWriter writer = attention_.writer();
    writer.include("attention_pipelined.cuh");
    writer.add_member(
        fmt::format("using Element = {};", storage_type(operand_type(attention_.math, 0))));
    writer.add_member(fmt::format("using KeyType = {};", mma_type(key_math_)));
    add_tiling(writer, layout);
    add_wgmma(writer, "multiply_keys", {key_math_, layout.tile_keys});
    add_wgmma(writer, "multiply_values",
              {.math = attention_.math,
               .width = attention_.value_columns,
               .left_in_registers = true,
               .right_transposed = !is_tf32()});
    add_operand(writer, "q", attention_.q, layout.block_queries());
    add_operand(writer, "k", attention_.k, layout.stage_keys());
    add_operand(writer, "v", attention_.v, is_tf32() ? 32 : layout.stage_keys());
    add_biases(writer, layout);
    writer.add_epilogue(request_.region.body, 8, /*hoists_constants=*/false,
                        {attention_.batches, attention_.queries});

    Kernel kernel =
        writer.finish("pipelined_attention(problem);", layout.threads(), layout.blocks_per_sm);
    kernel.grid[0] = min(attention_.batches * ceil_div(attention_.queries, layout.block_queries()),
                         request_.gpu.multiprocessors * layout.blocks_per_sm);
    kernel.shared_bytes = shared_bytes(layout);
    return {fmt::format("attention tma queries={}x64 keys={}x{} stages={} residents={}{}",
                        layout.query_groups, layout.kv_splits, layout.tile_keys, layout.stages,
                        layout.blocks_per_sm, key_math_ == Math::e4m3 ? " fp8" : ""),
            {std::move(kernel)}};
  }

  const Attention& attention_;
  const TacticRequest& request_;
  int64_t batches_;
  int64_t queries_;
  int64_t keys_;
  Math key_math_;
  const Instruction* staged_bias_;
};

}  // namespace

std::vector<KernelTactic> pipelined_attention_tactics(const Attention& attention) {
  const bool applies = attention.request.gpu.has_hopper_kernels() &&
                       (attention.math == Math::tf32
                            ? attention.value_columns % 32 == 0
                            : attention.math == Math::f16 || attention.math == Math::bf16) &&
                       std::max(attention.key_columns, attention.value_columns) <= widest_wgmma &&
                       is_tma_operand(attention, attention.q, key_math_of(attention)) &&
                       is_tma_operand(attention, attention.k, key_math_of(attention)) &&
                       is_tma_operand(attention, attention.v, attention.math);
  return applies ? PipelinedPlanner(attention).tactics() : std::vector<KernelTactic>();
}

}  // namespace quench::cuda
