#include "cuda/codegen/attention/few_queries.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

using Kind = Instruction::Kind;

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
  int most_unrolled() const {
    const int for_other_rows = (shared_rows - 1) * (value_steps + 1) * vector_width / 2;
    return std::clamp(
        (register_budget - for_other_rows) / (value_steps * vector_registers + shared_rows - 1), 1,
        10);
  }
};

/// `Vector<T, width> name(batch, key, column, inside)`, with zeros past the last column.
void add_keyed_operand(KernelWriter& writer, const Attention& attention, std::string_view name,
                       const Function& operand, int width) {
  const std::optional<DType> type = loaded_type(attention, operand, width);
  const std::string signature =
      fmt::format("Vector<{}, {}> {}(index_t i0, index_t i1, index_t i2, bool inside)",
                  storage_type(type.value_or(DType::f32)), width, name);
  if (type) {
    add_chosen_address(writer, fmt::format("{}_address", name), operand);
    return writer.add_method(signature,
                             fmt::format("    const auto* from = {}_address(i0, i1, i2, inside);\n"
                                         "    return load<{}>(from, inside);\n",
                                         name, width));
  }
  writer.add_function(fmt::format("compute_{}", name), operand, Attention::column_axis, width);
  writer.add_method(signature, fmt::format("    Vector<float, {}> values;\n"
                                           "    compute_{}(i0, i1, i2, values.at, inside);\n"
                                           "    return values;\n",
                                           width, name));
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
  // Another iteration costs another trip to memory.
  const int64_t each =
      divide_up(keys_with_room(attention), int64_t{layout.kv_splits} * layout.groups);
  layout.unrolled_keys = static_cast<int>(divide_up(each, divide_up(each, layout.most_unrolled())));
  layout.block_rows = layout.shared_rows;
  if (layout.kv_splits == 1) layout.block_rows *= std::max(128 / layout.row_threads(), 1);
  return layout;
}

/// How many of a group's first keys may be ones that this run computes.
int64_t fresh_slots(const Attention& attention, const DecodeLayout& layout) {
  const Expr fresh = attention.keys - settled_keys(attention, layout.vector_width);
  return std::min<int64_t>(divide_up(fresh.range().max, int64_t{layout.kv_splits} * layout.groups),
                           layout.unrolled_keys);
}

KernelTactic decode_tactic(const Attention& attention, const DecodeLayout& layout) {
  KernelWriter writer = attention.writer();
  writer.include("attention_decode.cuh");
  writer.add_constant("vector_width", layout.vector_width);
  writer.add_constant("group_threads", layout.group_threads);
  writer.add_constant("value_steps", layout.value_steps);
  writer.add_constant("groups", layout.groups);
  writer.add_constant("unrolled_keys", layout.unrolled_keys);
  writer.add_constant("fresh_slots", fresh_slots(attention, layout));
  writer.add_constant("shared_rows", layout.shared_rows);
  writer.add_constant("prefetches", layout.prefetches ? 1 : 0);
  const auto add_keyed = [&](std::string_view name, const Function& operand,
                             const std::optional<Access>& copy) {
    add_keyed_operand(writer, attention, name, operand, layout.vector_width);
    if (!copy) return;
    writer.add_store(fmt::format("copy_{}", name), *copy, operand.shape, Attention::column_axis,
                     layout.vector_width);
  };
  add_keyed("k", attention.k, attention.k_copy);
  add_keyed("v", attention.v, attention.v_copy);
  const DecodeBlock block = {.threads = layout.threads(),
                             .rows = layout.block_rows,
                             .columns = layout.width(),
                             .row_warps = std::max(layout.row_threads() / warp_size, 1),
                             .kv_splits = layout.kv_splits};
  return few_queries_tactic(
      attention, writer, block, layout.vector_width, "DecodeAttention",
      fmt::format("attention rows groups={}x{} keys={} splits={}{}{}", layout.groups,
                  layout.group_threads, layout.unrolled_keys, layout.kv_splits,
                  layout.shared_rows > 1 ? fmt::format(" shared={}", layout.shared_rows) : "",
                  layout.prefetches ? " prefetch" : ""));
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
  return {divide_keys(attention, group, std::min<int64_t>(once, portable_cluster), 256),
          divide_keys(attention, group, std::min<int64_t>(twice, portable_cluster), 128),
          keys <= 1024 ? divide_keys(attention, group, 1, 512)
                       : divide_keys(attention, group, std::min<int64_t>(twice, 128), 256)};
}

}  // namespace

std::vector<KernelTactic> decode_attention_tactics(const Attention& attention) {
  const TacticRequest& request = attention.request;
  const DecodeLayout alone = group_for(attention);
  DecodeLayout shared = alone;
  shared.shared_rows = shared_rows_of(attention, most_shared_rows);
  std::vector<DecodeLayout> layouts = layouts_for(attention, shared);
  // Rows that share their keys leave fewer blocks, which may be too few for the chip.
  const int64_t rows = typical(request, attention.batches * attention.queries);
  if (rows / shared.shared_rows * portable_cluster < request.gpu.multiprocessors) {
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
