#include "cuda/codegen/attention/attention.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

constexpr int largest_cluster = 8;
/// The floats of keys and values that a thread has in flight.
constexpr int register_budget = 80;

/// The constants of kernels/attention_decode.cuh.
struct DecodeLayout {
  int vector_width = 4;
  int group_threads = 1;
  int value_steps = 1;
  int groups = 1;
  int unrolled_keys = 1;
  int kv_splits = 1;
  int block_rows = 1;

  int width() const { return value_steps * group_threads * vector_width; }
  int row_threads() const { return groups * group_threads; }
  int partial_bytes() const { return 4 * width() + 16; }
  int most_unrolled() const {
    return std::clamp(register_budget / (2 * value_steps * vector_width), 1, 10);
  }
};

/// How threads share the columns of a key.
DecodeLayout group_for(const Attention& attention) {
  DecodeLayout layout;
  const auto is_half_load = [&](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::load &&
           is_half(attention.request.schedule.buffers[instruction.access.buffer].dtype);
  };
  if (std::ranges::any_of(attention.k.code, is_half_load)) layout.vector_width = 8;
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
  if (layout.kv_splits == 1) layout.block_rows = std::max(128 / layout.row_threads(), 1);
  return layout;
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
  writer.add_constant("block_rows", layout.block_rows);
  writer.add_member(fmt::format("static constexpr bool is_clustered = {};", is_clustered));
  constexpr int axis = Attention::column_axis;
  writer.add_function("q", attention.q, axis, layout.vector_width);
  writer.add_function("k", attention.k, axis, layout.vector_width);
  writer.add_function("v", attention.v, axis, layout.vector_width);
  writer.add_prefetch("prefetch_k", attention.k, axis, layout.vector_width);
  writer.add_prefetch("prefetch_v", attention.v, axis, layout.vector_width);
  writer.add_function("scale", attention.scale, axis, 1);
  writer.add_function("bias", attention.bias, axis, 1);
  writer.add_epilogue(request.region.body, 1, /*hoists_constants=*/false,
                      {attention.batches, attention.queries});

  const Expr rows = attention.batches * attention.queries;
  const int64_t column_blocks = divide_up(attention.value_columns, layout.width());
  const int threads = layout.block_rows * layout.row_threads();
  const int partials = std::max(layout.block_rows, threads / warp_size);
  Kernel kernel = writer.finish("DecodeAttention<Problem>{problem}.run();", threads);
  kernel.grid = {ceil_div(rows, layout.block_rows) * layout.kv_splits, column_blocks, 1};
  kernel.shared_bytes = (partials + (is_clustered ? layout.kv_splits : 0)) * layout.partial_bytes();
  if (is_clustered) kernel.cluster[0] = layout.kv_splits;

  KernelTactic tactic{fmt::format("attention rows groups={}x{} keys={} splits={}", layout.groups,
                                  layout.group_threads, layout.unrolled_keys, layout.kv_splits),
                      {std::move(kernel)}};
  if (layout.kv_splits > 1 && !is_clustered) {
    tactic.kernels.push_back(writer.finish("DecodeAttention<Problem>{problem}.run_combine();",
                                           power_of_two_for(layout.width(), warp_size, 256)));
    tactic.kernels[1].grid = {rows, column_blocks, 1};
    tactic.scratch_bytes = rows * column_blocks * layout.kv_splits * layout.partial_bytes();
  }
  return tactic;
}

}  // namespace

std::vector<KernelTactic> decode_attention_tactics(const Attention& attention) {
  const TacticRequest& request = attention.request;
  const int64_t rows = typical(request, attention.batches * attention.queries);
  const int64_t keys = typical(request, attention.keys);
  const int64_t multiprocessors = request.gpu.multiprocessors;
  const DecodeLayout group = group_for(attention);

  std::vector<DecodeLayout> layouts;
  if (rows >= 2 * multiprocessors || keys <= 16) {
    const int64_t groups =
        std::min(divide_up(multiprocessors * 2048, rows * group.group_threads), divide_up(keys, 4));
    layouts = {
        divide_keys(attention, group, 1, power_of_two_for(groups * group.group_threads, 1, 256))};
  } else {
    const int64_t once = std::max<int64_t>(multiprocessors / rows, 1);
    const int64_t twice = 2 * multiprocessors / rows;
    layouts = {divide_keys(attention, group, std::min<int64_t>(once, largest_cluster), 256),
               divide_keys(attention, group, std::min<int64_t>(twice, largest_cluster), 128),
               keys <= 1024 ? divide_keys(attention, group, 1, 512)
                            : divide_keys(attention, group, std::min<int64_t>(twice, 128), 256)};
  }
  std::vector<KernelTactic> tactics;
  for (const DecodeLayout& layout : layouts)
    add_unless_known(tactics, decode_tactic(attention, layout));
  return tactics;
}

}  // namespace quench::cuda
