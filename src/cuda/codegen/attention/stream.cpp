#include "cuda/codegen/attention/few_queries.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

constexpr int stream_tile_keys = 16;
constexpr int chunk_columns = 8;
constexpr int most_stream_rows = 8;
constexpr int widest_stream_head = 256;

struct StreamLayout {
  int warps = 4;
  int stages = 1;
  int kv_splits = 1;
};

int stream_tile_bytes(const Attention& attention) {
  const int64_t lines =
      divide_up(attention.key_columns, 64) + divide_up(attention.value_columns, 64);
  return static_cast<int>(stream_tile_keys * lines * 128);
}

/// Where the kernel writes an operand's copy, as the function that would load it from there.
Function copy_as_load(const Access& copy, const Function& operand) {
  return {operand.shape, {{.kind = Instruction::Kind::load, .access = copy}}};
}

bool can_stream(const Attention& attention) {
  const Gpu& gpu = attention.request.gpu;
  const DType element = operand_type(attention.math, 0);
  const auto is_in_chunks = [&](const Function& operand, const std::optional<Access>& copy) {
    return operand.shape.back().constant() <= widest_stream_head &&
           loaded_type(attention, split_mask(operand).values, chunk_columns) == element &&
           (!copy ||
            loaded_type(attention, copy_as_load(*copy, operand), chunk_columns) == element);
  };
  return gpu.architecture >= 80 && gpu.has_tensor_cores && is_half(element) &&
         is_in_chunks(attention.k, attention.k_copy) && is_in_chunks(attention.v, attention.v_copy);
}

KernelTactic stream_tactic(const Attention& attention, int rows, const StreamLayout& layout) {
  KernelWriter writer = attention.writer();
  writer.include("attention_stream.cuh");
  writer.add_member(
      fmt::format("using Element = {};", storage_type(operand_type(attention.math, 0))));
  writer.add_constant("stages", layout.stages);
  writer.add_size("settled_keys", settled_keys(attention, chunk_columns));
  const auto add_keyed = [&](std::string_view name, const Function& operand,
                             const std::optional<Access>& copy) {
    const auto [values, is_kept] = split_mask(operand);
    add_mask(writer, fmt::format("keeps_{}", name), is_kept);
    add_chosen_address(writer, fmt::format("{}_address", name), values);
    if (copy)
      add_chosen_address(writer, fmt::format("{}_copy", name), copy_as_load(*copy, operand));
  };
  add_keyed("k", attention.k, attention.k_copy);
  add_keyed("v", attention.v, attention.v_copy);
  const DecodeBlock block = {
      .threads = layout.warps * warp_size,
      .rows = rows,
      .columns = static_cast<int>(divide_up(attention.value_columns, 16) * 16),
      .row_warps = layout.warps,
      .kv_splits = layout.kv_splits,
      // 128 registers leave room for the kernel before, beside which this one loads its tiles.
      .min_blocks = attention.value_columns <= 128 ? 16 / layout.warps : 1,
      .tile_bytes = layout.warps * layout.stages * stream_tile_bytes(attention)};
  return few_queries_tactic(
      attention, writer, block, chunk_columns, "StreamAttention",
      fmt::format("attention stream warps={} stages={} splits={}{}", layout.warps, layout.stages,
                  layout.kv_splits, rows > 1 ? fmt::format(" shared={}", rows) : ""));
}

/// At most these warps and splits, and as many stages as have keys and fit into `shared_bytes`.
StreamLayout fitted_layout(const Attention& attention, int warps, int64_t kv_splits,
                           int shared_bytes) {
  const int64_t tiles = divide_up(typical(attention.request, attention.keys), stream_tile_keys);
  const int fitting = std::max(shared_bytes / stream_tile_bytes(attention), 1);
  StreamLayout layout;
  layout.warps = static_cast<int>(std::min<int64_t>({warps, tiles, fitting}));
  layout.kv_splits =
      static_cast<int>(std::clamp<int64_t>(kv_splits, 1, divide_up(tiles, layout.warps)));
  const int64_t each = divide_up(keys_with_room(attention),
                                 int64_t{stream_tile_keys} * layout.warps * layout.kv_splits);
  layout.stages = static_cast<int>(std::min<int64_t>(each, fitting / layout.warps));
  return layout;
}

std::vector<StreamLayout> stream_layouts(const Attention& attention, int rows) {
  const Gpu& gpu = attention.request.gpu;
  const int64_t sets =
      divide_up(typical(attention.request, attention.batches * attention.queries), rows);
  // The rest is for what a cluster sends, and for the system.
  const int whole = gpu.shared_bytes * 7 / 8;
  const int64_t once = gpu.multiprocessors / sets;
  if (once == 0) {
    // Short blocks leave no long tail, and may run backwards to find their keys still cached.
    const int64_t waves =
        std::min<int64_t>(divide_up(16 * int64_t{gpu.multiprocessors}, sets), largest_cluster(gpu));
    return {fitted_layout(attention, 4, 1, whole / 2),
            fitted_layout(attention, 2, std::min<int64_t>(waves, portable_cluster), whole / 6),
            fitted_layout(attention, 4, std::min<int64_t>(divide_up(waves, 2), 4), whole / 3)};
  }
  // Only a few of the largest clusters fit on the chip together.
  const int64_t cluster = largest_cluster(gpu) == 1                   ? once
                          : once >= int64_t{2} * largest_cluster(gpu) ? largest_cluster(gpu)
                                                                      : portable_cluster;
  return {fitted_layout(attention, 8, std::min(once, cluster), whole),
          fitted_layout(attention, 4, std::min(2 * once, cluster), whole / 2),
          fitted_layout(attention, 8, once, whole)};
}

}  // namespace

std::vector<KernelTactic> stream_attention_tactics(const Attention& attention) {
  if (!can_stream(attention)) return {};
  const int rows = shared_rows_of(attention, most_stream_rows);
  std::vector<KernelTactic> tactics;
  for (const StreamLayout& layout : stream_layouts(attention, rows)) {
    add_unless_known(tactics, stream_tactic(attention, rows, layout));
  }
  return tactics;
}

}  // namespace quench::cuda
