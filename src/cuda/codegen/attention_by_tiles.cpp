#include <optional>

#include "cuda/codegen/attention.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

constexpr int row_axis = Attention::row_axis;
constexpr int column_axis = Attention::column_axis;

enum class BiasKind : std::uint8_t { none, by_key, by_score };

/// The constants of kernels/attention_by_tiles.cuh.
struct TileLayout {
  int query_warps = 4;
  int row_tiles = 1;
  int key_warps = 1;
  int warp_keys = 64;
  int stages = 2;

  int block_queries() const { return 16 * row_tiles * query_warps; }
  int tile_keys() const { return warp_keys * key_warps; }
  int warps() const { return query_warps * key_warps; }
};

bool varies(const Function& function, int axis) { return varies_with(function.code, axis).back(); }

BiasKind bias_kind_of(const Attention& attention) {
  if (varies(attention.bias, row_axis) || varies(attention.scale, column_axis)) {
    return BiasKind::by_score;
  }
  const Instruction& last = attention.bias.code.back();
  const bool is_zero = last.kind == Instruction::Kind::constant && to_double(last.number) == 0;
  return is_zero ? BiasKind::none : BiasKind::by_key;
}

/// Turing's tensor cores have f16 alone.
Math available_math(Math math, const Gpu& gpu) {
  return gpu.architecture >= 80 || math == Math::f16 ? math : Math::f32;
}

DType element_type(Math math) {
  if (math == Math::f16) return DType::f16;
  return math == Math::bf16 ? DType::bf16 : DType::f32;
}

int round_up(int64_t value, int multiple) {
  return static_cast<int>(std::max<int64_t>(divide_up(value, multiple), 1) * multiple);
}

class TilePlanner {
 public:
  explicit TilePlanner(const Attention& attention)
      : attention_(attention),
        request_(attention.request),
        math_(available_math(attention.math, request_.gpu)),
        dtype_(element_type(math_)),
        lanes_(widest_access / static_cast<int>(byte_size(dtype_))),
        bias_kind_(bias_kind_of(attention)),
        depth_(round_up(attention.key_columns, 2 * lanes_)),
        column_blocks_(round_up(attention.value_columns, 256) / 256),
        width_(round_up(divide_up(attention.value_columns, column_blocks_), 16)),
        queries_(typical(request_, attention.queries)),
        keys_(typical(request_, attention.keys)) {}

  std::vector<KernelTactic> tactics() const {
    // The most queries to a block, and so the least traffic, that leave few multiprocessors idle.
    int queries = power_of_two_for(queries_, 16, 128);
    while (queries > 16 && blocks_for(queries) * 10 < request_.gpu.multiprocessors * 7)
      queries /= 2;
    const bool is_narrow = width_ <= 64 && math_ != Math::f32;
    const bool pairs_tiles = is_narrow && queries >= 64 && bias_kind_ != BiasKind::by_score;

    std::vector<KernelTactic> tactics;
    const auto offer = [&](int block_queries, int row_tiles, int warps) {
      if (const auto layout = fitted(layout_for(block_queries, row_tiles, warps))) {
        add_unless_known(tactics, tactic_for(*layout));
      }
    };
    offer(queries, pairs_tiles ? 2 : 1, 8);
    if (is_narrow) offer(queries, 1, 16);
    if (queries > 16) offer(queries / 2, 1, is_narrow ? 16 : 8);
    return tactics;
  }

 private:
  int64_t blocks_for(int block_queries) const {
    return typical(request_, attention_.batches) * divide_up(queries_, block_queries) *
           column_blocks_;
  }

  /// Splits the keys among warps until a multiprocessor has `wanted` of them.
  TileLayout layout_for(int block_queries, int row_tiles, int wanted) const {
    TileLayout layout = {.query_warps = block_queries / (16 * row_tiles), .row_tiles = row_tiles};
    const int64_t resident = divide_up(blocks_for(block_queries), request_.gpu.multiprocessors);
    const int64_t key_warps = std::clamp<int64_t>(wanted / (resident * layout.query_warps), 1, 8);
    // Registers bound the scores of a warp.
    const bool is_crowded =
        width_ > 128 || math_ == Math::f32 ||
        (wanted > 8 && (bias_kind_ == BiasKind::by_score || math_ == Math::tf32));
    const int64_t rounds = divide_up(keys_, key_warps * (is_crowded ? 32 : 64));
    layout.warp_keys = round_up(divide_up(keys_, key_warps * rounds), 16);
    layout.key_warps = static_cast<int>(std::min(key_warps, divide_up(keys_, layout.warp_keys)));
    layout.stages = rounds > 1 ? 2 : 1;
    return layout;
  }

  /// Shrinks the layout until it fits in shared memory.
  std::optional<TileLayout> fitted(TileLayout layout) const {
    const int64_t resident =
        blocks_for(layout.block_queries()) > request_.gpu.multiprocessors ? 2 : 1;
    while (layout.warp_keys > 32 && shared_bytes(layout) * resident > request_.gpu.shared_bytes) {
      layout.warp_keys -= 16;
    }
    while (shared_bytes(layout) > request_.gpu.shared_bytes) {
      if (layout.key_warps > 1) {
        layout.key_warps /= 2;
      } else if (layout.query_warps > 4) {
        layout.query_warps /= 2;
      } else if (layout.stages > 1) {
        layout.stages = 1;
      } else if (layout.warp_keys > 16) {
        layout.warp_keys = 16;
      } else if (layout.query_warps > 1) {
        layout.query_warps /= 2;
      } else {
        return std::nullopt;
      }
    }
    return layout;
  }

  int bias_window(const TileLayout& layout) const {
    if (bias_kind_ != BiasKind::by_key) return 0;
    return round_up(std::min<int64_t>(attention_.keys.range().max, 1024), layout.tile_keys());
  }

  int shared_bytes(const TileLayout& layout) const {
    const auto row_bytes = [&](int columns) {
      return static_cast<int>(byte_size(dtype_, columns)) + widest_access;
    };
    const int tiles = layout.block_queries() * row_bytes(depth_) +
                      layout.stages * layout.tile_keys() * (row_bytes(depth_) + row_bytes(width_));
    const int parts = layout.key_warps * layout.block_queries() * (4 * width_ + 16);
    return std::max(tiles + 4 * bias_window(layout), parts);
  }

  void add_operand(KernelWriter& writer, std::string_view name, const Function& operand) const {
    const std::optional<Access> load = as_load(operand);
    std::string_view source = attention_.is_transposed(operand) ? "transposed" : "computed";
    if (load && request_.schedule.buffers[load->buffer].dtype == dtype_ &&
        vector_width(*load, column_axis, operand.shape[column_axis], lanes_) == lanes_) {
      source = "copied";
      writer.add_address(name, *load, 3);
    } else {
      writer.add_function(name, operand, column_axis, lanes_);
    }
    writer.add_member(fmt::format("static constexpr Source {}_source = Source::{};", name, source));
  }

  std::string products() const {
    if (math_ == Math::f32) return "ExactProducts<Problem>";
    return fmt::format("FragmentProducts<Problem, {}>",
                       math_ == Math::tf32 ? "tf32" : storage_type(dtype_));
  }

  KernelTactic tactic_for(const TileLayout& layout) const {
    KernelWriter writer = attention_.writer();
    writer.include("attention_by_tiles.cuh");
    writer.include("attention_products.cuh");
    writer.add_constant("depth", depth_);
    writer.add_constant("width", width_);
    writer.add_constant("query_warps", layout.query_warps);
    writer.add_constant("row_tiles", layout.row_tiles);
    writer.add_constant("key_warps", layout.key_warps);
    writer.add_constant("warp_keys", layout.warp_keys);
    writer.add_constant("stages", layout.stages);
    writer.add_constant("bias_window", bias_window(layout));
    constexpr std::array<std::string_view, 3> bias_kinds = {"none", "by_key", "by_score"};
    writer.add_member(fmt::format("static constexpr Bias bias_kind = Bias::{};",
                                  bias_kinds.at(static_cast<size_t>(bias_kind_))));
    writer.add_member(fmt::format("static constexpr bool scale_varies_by_key = {};",
                                  varies(attention_.scale, column_axis)));
    writer.add_member(fmt::format("static constexpr bool skips_masked_tiles = {};",
                                  bias_kind_ != BiasKind::none && keys_ > layout.tile_keys()));
    add_operand(writer, "q", attention_.q);
    add_operand(writer, "k", attention_.k);
    add_operand(writer, "v", attention_.v);
    writer.add_function("scale", attention_.scale, column_axis, 2);
    writer.add_function("bias", attention_.bias, column_axis,
                        bias_kind_ == BiasKind::by_score ? 2 : 1);
    writer.add_epilogue(request_.region.body, 4);

    Kernel kernel =
        writer.finish(fmt::format("AttentionByTiles<Problem, {}>{{problem}}.run();", products()),
                      warp_size * layout.warps(), least_resident(layout));
    kernel.grid = {attention_.batches * ceil_div(attention_.queries, layout.block_queries()),
                   column_blocks_, 1};
    kernel.shared_bytes = shared_bytes(layout);
    return {fmt::format("attention tiles queries={}x{} keys={}x{} stages={}", layout.query_warps,
                        16 * layout.row_tiles, layout.key_warps, layout.warp_keys, layout.stages),
            {std::move(kernel)}};
  }

  /// Holds light warps to 128 registers where there are enough blocks to use the room.
  int least_resident(const TileLayout& layout) const {
    const int scores = layout.warp_keys * (bias_kind_ == BiasKind::by_score ? 2 : 1);
    const int live = layout.row_tiles * (scores + width_ + 4 * depth_ / lanes_) / 2;
    const int64_t blocks =
        divide_up(blocks_for(layout.block_queries()), request_.gpu.multiprocessors);
    return live > 96 ? 1 : static_cast<int>(std::clamp<int64_t>(16 / layout.warps(), 1, blocks));
  }

  const Attention& attention_;
  const TacticRequest& request_;
  Math math_;
  DType dtype_;
  int lanes_;
  BiasKind bias_kind_;
  int depth_;
  int column_blocks_;
  int width_;
  int64_t queries_;
  int64_t keys_;
};

}  // namespace

std::vector<KernelTactic> attention_by_tiles(const Attention& attention) {
  return TilePlanner(attention).tactics();
}

}  // namespace quench::cuda
