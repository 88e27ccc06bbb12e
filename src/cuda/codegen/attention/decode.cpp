#include "cuda/codegen/attention/attention.h"
#include "cuda/codegen/index_lowering.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

using Kind = Instruction::Kind;

constexpr int largest_cluster = 8;
constexpr int most_shared_rows = 4;
/// The registers of keys and values that a thread has in flight.
constexpr int register_budget = 80;

/// The constants of kernels/attention_decode.cuh.
struct DecodeLayout {
  int vector_width = 4;
  int group_threads = 1;
  int value_steps = 1;
  int vector_registers = 4;  ///< For one vector of k and one of v.
  int shared_rows = 1;
  int groups = 1;
  int unrolled_keys = 1;
  int kv_splits = 1;
  int block_rows = 1;
  bool prefetches = false;

  int width() const { return value_steps * group_threads * vector_width; }
  int row_threads() const { return groups * group_threads; }
  int threads() const { return block_rows / shared_rows * row_threads(); }
  int partial_bytes() const { return 4 * width() + 16; }
  int most_unrolled() const {
    const int for_other_rows = (shared_rows - 1) * (value_steps + 1) * vector_width / 2;
    return std::clamp(
        (register_budget - for_other_rows) / (value_steps * vector_registers + shared_rows - 1), 1,
        10);
  }
};

/// The type of the vectors, if the function only chooses where to load one from, as between a cache
/// and a new token. A thread then holds them as they lie in memory.
std::optional<DType> loaded_type(const Attention& attention, const Function& operand, int width) {
  std::optional<DType> type;
  for (const Instruction& step : operand.code) {
    const auto uses_column = [](const Expr& condition) {
      return condition.uses(Attention::column_axis);
    };
    if (step.kind == Kind::load) {
      const DType stored = attention.request.schedule.buffers[step.access.buffer].dtype;
      if (!is_float(stored) || byte_size(stored) > 4 || type.value_or(stored) != stored ||
          widest_vector(step.access, Attention::column_axis, operand.shape.back(), width) !=
              width) {
        return std::nullopt;
      }
      type = stored;
    } else if (step.kind == Kind::within ? std::ranges::any_of(step.access.guard, uses_column)
                                         : step.kind != Kind::apply || !is_float(step.dtype) ||
                                               step.scalar != ScalarOp::select) {
      return std::nullopt;
    }
  }
  return type;
}

/// `Vector<T, width> name(batch, key, column)`, with zeros past the last column.
void add_keyed_operand(KernelWriter& writer, const Attention& attention, std::string_view name,
                       const Function& operand, int width) {
  const std::optional<DType> type = loaded_type(attention, operand, width);
  const std::string signature = fmt::format("Vector<{}, {}> {}(index_t i0, index_t i1, index_t i2)",
                                            storage_type(type.value_or(DType::f32)), width, name);
  if (!type) {
    writer.add_function(fmt::format("compute_{}", name), operand, Attention::column_axis, width);
    return writer.add_method(signature, fmt::format("    Vector<float, {}> values;\n"
                                                    "    compute_{}(i0, i1, i2, values.at);\n"
                                                    "    return values;\n",
                                                    width, name));
  }
  ScalarGraph graph;
  IndexLowering indices(graph, writer);
  for (int axis = 0; axis < 3; ++axis) indices.variable(fmt::format("i{}", axis), 1);
  std::vector<ScalarGraph::Id> addresses;
  std::vector<ScalarGraph::Id> conditions;
  for (const Instruction& step : operand.code) {
    if (step.kind == Kind::apply) {
      const std::vector<int>& at = step.operands;
      const auto choose = [&](const std::vector<ScalarGraph::Id>& values) {
        return graph.phrase("($ ? $ : $)", {conditions[at[0]], values[at[1]], values[at[2]]});
      };
      addresses.push_back(choose(addresses));
      conditions.push_back(choose(conditions));
      continue;
    }
    conditions.push_back(indices.holds(step.access.guard));
    addresses.push_back(step.kind == Kind::within
                            ? conditions.back()
                            : graph.phrase("(" + writer.pointer_to(step.access.buffer) + " + $)",
                                           {indices.index(step.access.offset)}));
  }
  Printer code(graph);
  const std::string address = code.use(addresses.back());
  code.line(fmt::format("return load<{}>({}, {} & (i2 < {}));", width, address,
                        code.use(conditions.back()), operand.shape.back().constant()));
  writer.add_method(signature, code.text());
}

/// Whether each `count` consecutive batches have the same keys and values.
bool batches_share_keys(const Attention& attention, int count) {
  const std::optional<Expr> groups = exact_div(attention.batches, count);
  if (!groups) return false;
  constexpr int within = 63;
  const Expr batch = Expr::variable(0, *groups) * count + Expr::variable(within, count);
  bool is_shared = true;
  for (Function operand : {attention.k, attention.v}) {
    for (Instruction& step : operand.code) {
      for_each_expr(step,
                    [&](Expr& expr) { is_shared &= !substitute(expr, 0, batch).uses(within); });
    }
  }
  return is_shared;
}

/// The most consecutive rows that have the same keys and values, and that divide the others evenly.
int shared_rows_of(const Attention& attention) {
  if (!attention.queries.is_constant() || attention.queries.constant() < 1) return 1;
  const int64_t queries = attention.queries.constant();
  for (int rows = most_shared_rows; rows > 1; --rows) {
    if (queries % rows == 0) return rows;
    if (rows % queries == 0 && batches_share_keys(attention, static_cast<int>(rows / queries))) {
      return rows;
    }
  }
  return 1;
}

/// How threads share the columns of a key.
DecodeLayout group_for(const Attention& attention) {
  DecodeLayout layout;
  const auto is_half_load = [&](const Instruction& instruction) {
    return instruction.kind == Kind::load &&
           is_half(attention.request.schedule.buffers[instruction.access.buffer].dtype);
  };
  if (std::ranges::any_of(attention.k.code, is_half_load)) layout.vector_width = 8;
  const auto registers = [&](const Function& operand) {
    const DType type = loaded_type(attention, operand, layout.vector_width).value_or(DType::f32);
    return static_cast<int>(byte_size(type, layout.vector_width)) / 4;
  };
  layout.vector_registers = registers(attention.k) + registers(attention.v);
  const int columns = std::max(attention.key_columns, attention.value_columns);
  // Narrow groups give a warp more keys, which are what is contiguous in a transposed operand.
  const bool is_transposed =
      attention.is_transposed(attention.k) || attention.is_transposed(attention.v);
  layout.group_threads =
      power_of_two_for(divide_up(columns, is_transposed ? 16 : layout.vector_width), 1, warp_size);
  layout.value_steps = static_cast<int>(std::clamp<int64_t>(
      divide_up(attention.value_columns, layout.group_threads * layout.vector_width), 1,
      16 / layout.vector_width));
  return layout;
}

/// Divides the keys among at most `kv_splits` blocks of at most `threads` threads for each query.
DecodeLayout divide_keys(const Attention& attention, DecodeLayout layout, int64_t kv_splits,
                         int threads) {
  const int64_t keys = typical(attention.request, attention.keys);
  const int64_t most_groups = std::max(threads / layout.group_threads, 1);
  layout.kv_splits = static_cast<int>(std::clamp<int64_t>(keys / most_groups, 1, kv_splits));
  layout.groups =
      power_of_two_for(divide_up(keys, layout.kv_splits), 1, static_cast<int>(most_groups));
  // A KV cache grows, so leave room: another iteration costs another trip to memory.
  const int64_t room = std::min(keys + keys / 8, attention.keys.range().max);
  const int64_t each =
      std::max<int64_t>(divide_up(room, int64_t{layout.kv_splits} * layout.groups), 1);
  layout.unrolled_keys = static_cast<int>(divide_up(each, divide_up(each, layout.most_unrolled())));
  layout.block_rows = layout.shared_rows;
  if (layout.kv_splits == 1) layout.block_rows *= std::max(128 / layout.row_threads(), 1);
  return layout;
}

void add_operands(KernelWriter& writer, const Attention& attention, int width) {
  writer.add_function("q", attention.q, Attention::column_axis, width);
  const auto add_keyed = [&](std::string_view name, const Function& operand,
                             const std::optional<Access>& copy) {
    add_keyed_operand(writer, attention, name, operand, width);
    writer.add_prefetch(fmt::format("prefetch_{}", name), operand, Attention::column_axis, width);
    writer.add_constant(fmt::format("copies_{}", name), copy ? 1 : 0);
    if (copy)
      writer.add_store(fmt::format("copy_{}", name), *copy, operand.shape, Attention::column_axis,
                       width);
  };
  add_keyed("k", attention.k, attention.k_copy);
  add_keyed("v", attention.v, attention.v_copy);
  writer.add_function("scale", attention.scale, Attention::column_axis, 1);
  writer.add_function("bias", attention.bias, Attention::column_axis, 1);
}

KernelTactic decode_tactic(const Attention& attention, const DecodeLayout& layout) {
  const TacticRequest& request = attention.request;
  const bool is_clustered = layout.kv_splits > 1 && layout.kv_splits <= largest_cluster &&
                            request.gpu.has_hopper_kernels();
  KernelWriter writer = attention.writer();
  writer.include("attention_decode.cuh");
  writer.add_constant("vector_width", layout.vector_width);
  writer.add_constant("group_threads", layout.group_threads);
  writer.add_constant("value_steps", layout.value_steps);
  writer.add_constant("groups", layout.groups);
  writer.add_constant("unrolled_keys", layout.unrolled_keys);
  writer.add_constant("kv_splits", layout.kv_splits);
  writer.add_constant("shared_rows", layout.shared_rows);
  writer.add_constant("block_rows", layout.block_rows);
  writer.add_constant("prefetches", layout.prefetches ? 1 : 0);
  writer.add_member(fmt::format("static constexpr bool is_clustered = {};", is_clustered));
  add_operands(writer, attention, layout.vector_width);
  writer.add_epilogue(request.region.body, 1, /*hoists_constants=*/false,
                      {attention.batches, attention.queries});

  const Expr row_blocks = ceil_div(attention.batches * attention.queries, layout.block_rows);
  const int64_t column_blocks = divide_up(attention.value_columns, layout.width());
  const int row_warps = std::max(layout.row_threads() / warp_size, 1);
  Kernel kernel = writer.finish("DecodeAttention<Problem>{problem}.run();", layout.threads());
  kernel.grid = {row_blocks * layout.kv_splits, column_blocks, 1};
  kernel.shared_bytes = layout.block_rows * (row_warps + (is_clustered ? layout.kv_splits : 0)) *
                        layout.partial_bytes();
  if (is_clustered) kernel.cluster[0] = layout.kv_splits;

  KernelTactic tactic{
      fmt::format("attention rows groups={}x{} keys={} splits={}{}{}", layout.groups,
                  layout.group_threads, layout.unrolled_keys, layout.kv_splits,
                  layout.shared_rows > 1 ? fmt::format(" shared={}", layout.shared_rows) : "",
                  layout.prefetches ? " prefetch" : ""),
      {std::move(kernel)}};
  if (layout.kv_splits > 1 && !is_clustered) {
    tactic.kernels.push_back(writer.finish(
        "DecodeAttention<Problem>{problem}.run_combine();",
        power_of_two_for(int64_t{layout.block_rows} * layout.width(), warp_size, 256)));
    tactic.kernels[1].grid = {row_blocks, column_blocks, 1};
    tactic.scratch_bytes =
        row_blocks * layout.block_rows * column_blocks * layout.kv_splits * layout.partial_bytes();
  }
  return tactic;
}

std::vector<DecodeLayout> layouts_for(const Attention& attention, const DecodeLayout& group) {
  const TacticRequest& request = attention.request;
  const int64_t sets =
      divide_up(typical(request, attention.batches * attention.queries), group.shared_rows);
  const int64_t keys = typical(request, attention.keys);
  const int64_t multiprocessors = request.gpu.multiprocessors;
  if (sets >= 2 * multiprocessors || keys <= 16) {
    const int64_t groups =
        std::min(divide_up(multiprocessors * 2048, sets * group.group_threads), divide_up(keys, 4));
    return {
        divide_keys(attention, group, 1, power_of_two_for(groups * group.group_threads, 1, 256))};
  }
  const int64_t once = std::max<int64_t>(multiprocessors / sets, 1);
  const int64_t twice = 2 * multiprocessors / sets;
  return {divide_keys(attention, group, std::min<int64_t>(once, largest_cluster), 256),
          divide_keys(attention, group, std::min<int64_t>(twice, largest_cluster), 128),
          keys <= 1024 ? divide_keys(attention, group, 1, 512)
                       : divide_keys(attention, group, std::min<int64_t>(twice, 128), 256)};
}

}  // namespace

std::vector<KernelTactic> decode_attention_tactics(const Attention& attention) {
  const TacticRequest& request = attention.request;
  const DecodeLayout alone = group_for(attention);
  DecodeLayout shared = alone;
  shared.shared_rows = shared_rows_of(attention);
  std::vector<DecodeLayout> layouts = layouts_for(attention, shared);
  // Rows that share their keys leave fewer blocks, which may be too few for the chip.
  const int64_t rows = typical(request, attention.batches * attention.queries);
  if (rows / shared.shared_rows * largest_cluster < request.gpu.multiprocessors) {
    std::ranges::copy(layouts_for(attention, alone), std::back_inserter(layouts));
  }
  std::vector<KernelTactic> tactics;
  for (DecodeLayout layout : layouts) {
    add_unless_known(tactics, decode_tactic(attention, layout));
    const int at_a_time = layout.unrolled_keys * layout.kv_splits * layout.groups;
    layout.prefetches = typical(request, attention.keys) > int64_t{2} * at_a_time;
    add_unless_known(tactics, decode_tactic(attention, layout));
  }
  return tactics;
}

}  // namespace quench::cuda
