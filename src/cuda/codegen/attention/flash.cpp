#include <optional>

#include "cuda/codegen/attention/attention.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

constexpr int column_axis = Attention::column_axis;

/// The constants of kernels/attention_flash.cuh.
struct FlashLayout {
  bool by_warpgroups = false;
  int head_dim = 0;
  int value_dim = 0;
  int query_warps = 4;
  int row_tiles = 1;
  int kv_splits = 1;
  int tile_keys = 64;
  int stages = 2;

  int block_queries() const { return 16 * row_tiles * query_warps; }
  int round_keys() const { return tile_keys * kv_splits; }
  int warps() const { return query_warps * kv_splits; }
};

/// Turing's tensor cores have f16 alone.
Math available_math(Math math, const Gpu& gpu) {
  return gpu.architecture >= 80 || math == Math::f16 ? math : Math::f32;
}

DType element_type(Math math) {
  if (math == Math::f16) return DType::f16;
  return math == Math::bf16 ? DType::bf16 : DType::f32;
}

int vector_width_of(DType dtype) { return widest_access / static_cast<int>(byte_size(dtype)); }

int round_up(int64_t value, int multiple) {
  return static_cast<int>(std::max<int64_t>(divide_up(value, multiple), 1) * multiple);
}

class FlashPlanner {
 public:
  explicit FlashPlanner(const Attention& attention)
      : attention_(attention),
        request_(attention.request),
        math_(available_math(attention.math, request_.gpu)),
        dtype_(element_type(math_)),
        bias_kind_(attention.bias_kind),
        has_fp8_keys_(is_half(dtype_) && request_.gpu.multiplies_fp8() &&
                      !request_.gpu.has_hopper_kernels() &&
                      is_copyable(attention.q, DType::f8e4m3fn) &&
                      is_copyable(attention.k, DType::f8e4m3fn)),
        key_dtype_(has_fp8_keys_ ? DType::f8e4m3fn : dtype_),
        head_dim_(round_up(attention.key_columns, 2 * vector_width_of(key_dtype_))),
        column_blocks_(round_up(attention.value_columns, 256) / 256),
        value_dim_(round_up(divide_up(attention.value_columns, column_blocks_), 16)),
        queries_(typical(request_, attention.queries)),
        keys_(typical(request_, attention.keys)) {}

  std::vector<KernelTactic> tactics() const {
    // The most queries to a block, and so the least traffic, that leave few multiprocessors idle.
    int queries = power_of_two_for(queries_, 16, 128);
    while (queries > 16 && blocks_for(queries) * 10 < request_.gpu.multiprocessors * 7)
      queries /= 2;
    const bool is_narrow = value_dim_ <= 64 && math_ != Math::f32;
    const bool pairs_tiles = is_narrow && queries >= 64 && bias_kind_ != BiasKind::by_score;

    std::vector<KernelTactic> tactics;
    const auto offer = [&](const std::optional<FlashLayout>& layout) {
      if (layout) add_unless_known(tactics, tactic_for(*layout));
    };
    if (suits_warpgroups()) {
      offer(warpgroup_layout(64, 16));
      if (queries > 64) offer(warpgroup_layout(128, 16));
      if (queries > 64) offer(warpgroup_layout(128, 8));
      if (queries > 64 && keys_ > 256) return tactics;
    }
    // A warp with two tiles of queries reads half as much of shared memory for each. Wide heads
    // leave barely the registers for that.
    if (!request_.gpu.has_hopper_kernels() && queries == 128 && value_dim_ <= 128 &&
        is_half(dtype_) && bias_kind_ != BiasKind::by_score) {
      offer(fitted(layout_for(queries, 2, 8)));
    }
    offer(fitted(layout_for(queries, pairs_tiles ? 2 : 1, 8)));
    if (tactics.size() > 2) return tactics;
    if (is_narrow) offer(fitted(layout_for(queries, 1, pairs_tiles ? 8 : 4)));
    if (queries > 16) offer(fitted(layout_for(queries / 2, 1, 8)));
    return tactics;
  }

 private:
  /// Whether the operand lies in memory in this type, in aligned vectors.
  bool is_copyable(const Function& operand, DType dtype) const {
    const std::optional<Access> load = as_load(operand);
    const int width = vector_width_of(dtype);
    return load && request_.schedule.buffers[load->buffer].dtype == dtype &&
           widest_vector(*load, column_axis, operand.shape[column_axis], width) == width;
  }

  int64_t blocks_for(int block_queries) const {
    return typical(request_, attention_.batches) * divide_up(queries_, block_queries) *
           column_blocks_;
  }

  /// The KV splits that bring a multiprocessor to `wanted` warps.
  int64_t kv_splits_for(const FlashLayout& layout, int wanted) const {
    const int64_t resident =
        divide_up(blocks_for(layout.block_queries()), request_.gpu.multiprocessors);
    return std::clamp<int64_t>(wanted / (resident * layout.query_warps), 1, 8);
  }

  /// Divides the keys evenly, in tiles of at most `most_keys`.
  void divide_keys(FlashLayout& layout, int64_t kv_splits, int most_keys, int multiple) const {
    const int64_t rounds = divide_up(keys_, kv_splits * most_keys);
    layout.tile_keys = round_up(divide_up(keys_, kv_splits * rounds), multiple);
    layout.kv_splits = static_cast<int>(std::min(kv_splits, divide_up(keys_, layout.tile_keys)));
    layout.stages = rounds > 1 ? 2 : 1;
  }

  FlashLayout layout_for(int block_queries, int row_tiles, int wanted_warps) const {
    FlashLayout layout = {false, head_dim_, value_dim_, block_queries / (16 * row_tiles),
                          row_tiles};
    // Registers bound the scores of a warp.
    const bool is_crowded = value_dim_ > 128 || math_ == Math::f32;
    const int most_keys = is_crowded ? 32 : row_tiles * value_dim_ > 192 ? 48 : 64;
    divide_keys(layout, kv_splits_for(layout, wanted_warps), most_keys, 16);
    return layout;
  }

  bool suits_warpgroups() const {
    return request_.gpu.has_hopper_kernels() && math_ != Math::f32 && queries_ > 32 && keys_ > 64 &&
           std::min(head_dim_, value_dim_) > 32 &&
           std::max(head_dim_, value_dim_) <= (is_half(dtype_) ? 128 : 64);
  }

  std::optional<FlashLayout> warpgroup_layout(int block_queries, int wanted_warps) const {
    FlashLayout layout = {true, round_up(head_dim_, 64), round_up(value_dim_, 64),
                          block_queries / 16};
    // Above 128 registers a thread, a multiprocessor holds one block of eight warps.
    const int64_t kv_splits =
        fits_128_registers(layout) ? kv_splits_for(layout, wanted_warps) : 8 / layout.query_warps;
    divide_keys(layout, kv_splits, 64, 64);
    while (layout.kv_splits > 1 && shared_bytes(layout) > request_.gpu.shared_bytes)
      --layout.kv_splits;
    if (shared_bytes(layout) > request_.gpu.shared_bytes) return std::nullopt;
    return layout;
  }

  /// Shrinks the layout until it fits in shared memory.
  std::optional<FlashLayout> fitted(FlashLayout layout) const {
    const int64_t resident =
        blocks_for(layout.block_queries()) > request_.gpu.multiprocessors ? 2 : 1;
    while (layout.tile_keys > 32 && shared_bytes(layout) * resident > request_.gpu.shared_bytes) {
      layout.tile_keys -= 16;
    }
    while (shared_bytes(layout) > request_.gpu.shared_bytes) {
      if (layout.kv_splits > 1) {
        layout.kv_splits /= 2;
      } else if (layout.query_warps > 4) {
        layout.query_warps /= 2;
      } else if (layout.stages > 1) {
        layout.stages = 1;
      } else if (layout.tile_keys > 16) {
        layout.tile_keys = 16;
      } else if (layout.query_warps > 1) {
        layout.query_warps /= 2;
      } else {
        return std::nullopt;
      }
    }
    return layout;
  }

  int bias_window(const FlashLayout& layout) const {
    if (bias_kind_ != BiasKind::by_key) return 0;
    return round_up(std::min<int64_t>(attention_.keys.range().max, 2048), layout.round_keys());
  }

  int shared_bytes(const FlashLayout& layout) const {
    const int padding = layout.by_warpgroups ? 0 : 16;
    const int key_row = static_cast<int>(byte_size(key_dtype_, layout.head_dim)) + padding;
    const int value_row = static_cast<int>(byte_size(dtype_, layout.value_dim)) + padding;
    const int tiles = layout.block_queries() * key_row +
                      layout.stages * layout.round_keys() * (key_row + value_row);
    const int partials = layout.kv_splits * layout.block_queries() * (4 * layout.value_dim + 16);
    return std::max(tiles + 4 * bias_window(layout), partials);
  }

  void add_operand(KernelWriter& writer, std::string_view name, const Function& operand,
                   DType dtype, const FlashLayout& layout) const {
    std::string_view source = attention_.is_transposed(operand) ? "transposed" : "computed";
    const bool is_rounded = layout.by_warpgroups && math_ == Math::tf32;
    if (!is_rounded && is_copyable(operand, dtype)) {
      source = "copied";
      writer.add_address(name, operand.code.back().access, 3);
    } else {
      writer.add_function(name, operand, column_axis, vector_width_of(dtype));
    }
    writer.add_member(fmt::format("static constexpr Source {}_source = Source::{};", name, source));
  }

  std::string mma(const FlashLayout& layout) const {
    if (math_ == Math::f32) return "SimtAttentionMma<Problem>";
    return fmt::format("{}AttentionMma<Problem, {}{}>", layout.by_warpgroups ? "Warpgroup" : "Warp",
                       math_ == Math::tf32 ? "tf32" : storage_type(dtype_),
                       has_fp8_keys_ ? ", e4m3" : "");
  }

  KernelTactic tactic_for(const FlashLayout& layout) const {
    KernelWriter writer = attention_.writer();
    writer.include("attention_flash.cuh");
    writer.include(layout.by_warpgroups ? "attention_wgmma.cuh" : "attention_mma.cuh");
    writer.add_constant("head_dim", layout.head_dim);
    writer.add_constant("value_dim", layout.value_dim);
    writer.add_constant("query_warps", layout.query_warps);
    writer.add_constant("row_tiles", layout.row_tiles);
    writer.add_constant("kv_splits", layout.kv_splits);
    writer.add_constant("tile_keys", layout.tile_keys);
    writer.add_constant("stages", layout.stages);
    writer.add_constant("bias_window", bias_window(layout));
    attention_.add_bias_facts(writer);
    writer.add_member(fmt::format("static constexpr bool skips_masked_tiles = {};",
                                  bias_kind_ != BiasKind::none && keys_ > layout.round_keys()));
    add_operand(writer, "q", attention_.q, key_dtype_, layout);
    add_operand(writer, "k", attention_.k, key_dtype_, layout);
    add_operand(writer, "v", attention_.v, dtype_, layout);
    writer.add_function("scale", attention_.scale, column_axis, 4);
    writer.add_function("bias", attention_.bias, column_axis,
                        bias_kind_ == BiasKind::by_key ? 1 : 4);
    writer.add_epilogue(request_.region.body, 4, /*hoists_constants=*/false,
                        {attention_.batches, attention_.queries});

    Kernel kernel =
        writer.finish(fmt::format("FlashAttention<Problem, {}>{{problem}}.run();", mma(layout)),
                      warp_size * layout.warps(), min_blocks_per_sm(layout));
    kernel.grid = {attention_.batches * ceil_div(attention_.queries, layout.block_queries()),
                   column_blocks_, 1};
    kernel.shared_bytes = shared_bytes(layout);
    return {fmt::format("attention {} queries={}x{} keys={}x{} stages={}{}",
                        layout.by_warpgroups ? "wgmma" : "tiles", layout.query_warps,
                        16 * layout.row_tiles, layout.kv_splits, layout.tile_keys, layout.stages,
                        has_fp8_keys_ ? " fp8" : ""),
            {std::move(kernel)}};
  }

  /// Whether a thread gets by with 128 registers.
  bool fits_128_registers(const FlashLayout& layout) const {
    if (layout.by_warpgroups && math_ == Math::tf32) return false;
    const int scores = layout.tile_keys * (bias_kind_ == BiasKind::by_score ? 2 : 1);
    const int queries = 4 * layout.head_dim / vector_width_of(key_dtype_);
    return layout.row_tiles * (scores + layout.value_dim + queries) / 2 <= 96;
  }

  /// For __launch_bounds__. Capping at 128 registers leaves room for more blocks, or for the next
  /// kernel's.
  int min_blocks_per_sm(const FlashLayout& layout) const {
    return fits_128_registers(layout) ? std::max(16 / layout.warps(), 1) : 1;
  }

  const Attention& attention_;
  const TacticRequest& request_;
  Math math_;
  DType dtype_;
  BiasKind bias_kind_;
  bool has_fp8_keys_;  ///< And queries. Hopper multiplies those in pipelined.cpp.
  DType key_dtype_;
  int head_dim_;
  int column_blocks_;
  int value_dim_;
  int64_t queries_;
  int64_t keys_;
};

}  // namespace

std::vector<KernelTactic> flash_attention_tactics(const Attention& attention) {
  return FlashPlanner(attention).tactics();
}

}  // namespace quench::cuda
