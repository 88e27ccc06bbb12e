#include "cuda/codegen/attention.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

constexpr int largest_cluster = 8;
/// The floats of keys and values that a thread has in flight.
constexpr int register_budget = 80;

/// The constants of kernels/attention_by_rows.cuh.
struct RowLayout {
  int lanes = 4;
  int group_threads = 1;
  int value_steps = 1;
  int groups = 1;
  int unrolled_keys = 1;
  int splits = 1;
  int block_rows = 1;

  int width() const { return value_steps * group_threads * lanes; }
  int row_threads() const { return groups * group_threads; }
  int part_bytes() const { return 4 * width() + 16; }
  int most_unrolled() const {
    return std::clamp(register_budget / (2 * value_steps * lanes), 1, 10);
  }
};

/// How threads share the columns of a key.
RowLayout group_for(const Attention& attention) {
  RowLayout layout;
  const auto is_half_load = [&](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::load &&
           is_half(attention.request.schedule.buffers[instruction.access.buffer].dtype);
  };
  if (std::ranges::any_of(attention.k.code, is_half_load)) layout.lanes = 8;
  const int columns = std::max(attention.key_columns, attention.value_columns);
  // Narrow groups leave a warp more keys, which is what lies side by side in a transposed operand.
  const bool is_transposed =
      attention.is_transposed(attention.k) || attention.is_transposed(attention.v);
  layout.group_threads =
      power_of_two_for(divide_up(columns, is_transposed ? 16 : layout.lanes), 1, warp_size);
  layout.value_steps = static_cast<int>(
      std::clamp<int64_t>(divide_up(attention.value_columns, layout.group_threads * layout.lanes),
                          1, 16 / layout.lanes));
  return layout;
}

/// Deals the keys out to at most `splits` blocks of at most `threads` threads for each query.
RowLayout spread(const Attention& attention, RowLayout layout, int64_t splits, int threads) {
  const int64_t keys = typical(attention.request, attention.keys);
  const int64_t most_groups = std::max(threads / layout.group_threads, 1);
  layout.splits = static_cast<int>(std::clamp<int64_t>(keys / most_groups, 1, splits));
  layout.groups =
      power_of_two_for(divide_up(keys, layout.splits), 1, static_cast<int>(most_groups));
  // A cache grows, so leave room: another round costs another trip to memory.
  const int64_t room = std::min(keys + keys / 8, attention.keys.range().max);
  const int64_t each =
      std::max<int64_t>(divide_up(room, int64_t{layout.splits} * layout.groups), 1);
  layout.unrolled_keys = static_cast<int>(divide_up(each, divide_up(each, layout.most_unrolled())));
  if (layout.splits == 1) layout.block_rows = std::max(128 / layout.row_threads(), 1);
  return layout;
}

KernelTactic tactic_for(const Attention& attention, const RowLayout& layout) {
  const TacticRequest& request = attention.request;
  const bool is_clustered =
      layout.splits > 1 && layout.splits <= largest_cluster && request.gpu.has_hopper_kernels();
  KernelWriter writer = attention.writer();
  writer.include("attention_by_rows.cuh");
  writer.add_constant("lanes", layout.lanes);
  writer.add_constant("group_threads", layout.group_threads);
  writer.add_constant("value_steps", layout.value_steps);
  writer.add_constant("groups", layout.groups);
  writer.add_constant("unrolled_keys", layout.unrolled_keys);
  writer.add_constant("splits", layout.splits);
  writer.add_constant("block_rows", layout.block_rows);
  writer.add_member(fmt::format("static constexpr bool is_clustered = {};", is_clustered));
  constexpr int axis = Attention::column_axis;
  writer.add_function("q", attention.q, axis, layout.lanes);
  writer.add_function("k", attention.k, axis, layout.lanes);
  writer.add_function("v", attention.v, axis, layout.lanes);
  writer.add_prefetch("prefetch_k", attention.k, axis, layout.lanes);
  writer.add_prefetch("prefetch_v", attention.v, axis, layout.lanes);
  writer.add_function("scale", attention.scale, axis, 1);
  writer.add_function("bias", attention.bias, axis, 1);
  writer.add_epilogue(request.region.body, 1, /*hoists_constants=*/false,
                      {attention.batches, attention.queries});

  const Expr rows = attention.batches * attention.queries;
  const int64_t column_blocks = divide_up(attention.value_columns, layout.width());
  const int threads = layout.block_rows * layout.row_threads();
  const int parts = std::max(layout.block_rows, threads / warp_size);
  Kernel kernel = writer.finish("AttentionByRows<Problem>{problem}.run();", threads);
  kernel.grid = {ceil_div(rows, layout.block_rows) * layout.splits, column_blocks, 1};
  kernel.shared_bytes = (parts + (is_clustered ? layout.splits : 0)) * layout.part_bytes();
  if (is_clustered) kernel.cluster[0] = layout.splits;

  KernelTactic tactic{fmt::format("attention rows groups={}x{} keys={} splits={}", layout.groups,
                                  layout.group_threads, layout.unrolled_keys, layout.splits),
                      {std::move(kernel)}};
  if (layout.splits > 1 && !is_clustered) {
    tactic.kernels.push_back(writer.finish("AttentionByRows<Problem>{problem}.run_join();",
                                           power_of_two_for(layout.width(), warp_size, 256)));
    tactic.kernels[1].grid = {rows, column_blocks, 1};
    tactic.scratch_bytes = rows * column_blocks * layout.splits * layout.part_bytes();
  }
  return tactic;
}

}  // namespace

std::vector<KernelTactic> attention_by_rows(const Attention& attention) {
  const TacticRequest& request = attention.request;
  const int64_t rows = typical(request, attention.batches * attention.queries);
  const int64_t keys = typical(request, attention.keys);
  const int64_t multiprocessors = request.gpu.multiprocessors;
  const RowLayout group = group_for(attention);

  std::vector<RowLayout> layouts;
  if (rows >= 2 * multiprocessors || keys <= 16) {
    const int64_t groups =
        std::min(divide_up(multiprocessors * 2048, rows * group.group_threads), divide_up(keys, 4));
    layouts = {spread(attention, group, 1, power_of_two_for(groups * group.group_threads, 1, 256))};
  } else {
    const int64_t once = std::max<int64_t>(multiprocessors / rows, 1);
    const int64_t twice = 2 * multiprocessors / rows;
    layouts = {spread(attention, group, std::min<int64_t>(once, largest_cluster), 256),
               spread(attention, group, std::min<int64_t>(twice, largest_cluster), 128),
               keys <= 1024 ? spread(attention, group, 1, 512)
                            : spread(attention, group, std::min<int64_t>(twice, 128), 256)};
  }
  std::vector<KernelTactic> tactics;
  for (const RowLayout& layout : layouts) add_unless_known(tactics, tactic_for(attention, layout));
  return tactics;
}

}  // namespace quench::cuda
