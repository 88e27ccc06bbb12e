#include <optional>

#include "cuda/codegen/attention.h"
#include "cuda/codegen/levels.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

constexpr int row_axis = Attention::row_axis;
constexpr int column_axis = Attention::column_axis;

enum class BiasKind : std::uint8_t { none, by_key, by_position, by_score };

/// The constants of kernels/attention_by_tiles.cuh.
struct TileLayout {
  bool by_warpgroups = false;
  int depth = 0;
  int width = 0;
  int query_warps = 4;
  int row_tiles = 1;
  int teams = 1;
  int tile_keys = 64;
  int stages = 2;

  int block_queries() const { return 16 * row_tiles * query_warps; }
  int round_keys() const { return tile_keys * teams; }
  int warps() const { return query_warps * teams; }
};

bool varies(const Function& function, int axis) { return varies_with(function.code, axis).back(); }

bool loads(const Function& function) {
  return std::ranges::count(function.code, Instruction::Kind::load, &Instruction::kind) > 0;
}

bool may_be_zero(const Function& function) {
  const Instruction& last = function.code.back();
  return last.kind != Instruction::Kind::constant || to_double(last.number) == 0;
}

BiasKind bias_kind_of(const Attention& attention) {
  if (varies(attention.scale, column_axis)) return BiasKind::by_score;
  if (varies(attention.bias, row_axis)) {
    return monotone_parts(attention.bias) ? BiasKind::by_position : BiasKind::by_score;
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
    const auto offer = [&](const std::optional<TileLayout>& layout) {
      if (layout) add_unless_known(tactics, tactic_for(*layout));
    };
    if (suits_warpgroups()) {
      offer(warpgroup_layout(64, 16));
      if (queries > 64) offer(warpgroup_layout(128, 16));
      if (queries > 64) offer(warpgroup_layout(128, 8));
      if (queries > 64 && keys_ > 256) return tactics;
    }
    offer(fitted(layout_for(queries, pairs_tiles ? 2 : 1, 8)));
    if (tactics.size() > 2) return tactics;
    if (is_narrow) offer(fitted(layout_for(queries, 1, pairs_tiles ? 8 : 4)));
    if (queries > 16) offer(fitted(layout_for(queries / 2, 1, 8)));
    return tactics;
  }

 private:
  int64_t blocks_for(int block_queries) const {
    return typical(request_, attention_.batches) * divide_up(queries_, block_queries) *
           column_blocks_;
  }

  /// The teams that bring a multiprocessor to `wanted` warps.
  int64_t teams_for(const TileLayout& layout, int wanted) const {
    const int64_t resident =
        divide_up(blocks_for(layout.block_queries()), request_.gpu.multiprocessors);
    return std::clamp<int64_t>(wanted / (resident * layout.query_warps), 1, 8);
  }

  /// Deals the keys out evenly, in tiles of at most `most_keys`.
  void deal_keys(TileLayout& layout, int64_t teams, int most_keys, int multiple) const {
    const int64_t rounds = divide_up(keys_, teams * most_keys);
    layout.tile_keys = round_up(divide_up(keys_, teams * rounds), multiple);
    layout.teams = static_cast<int>(std::min(teams, divide_up(keys_, layout.tile_keys)));
    layout.stages = rounds > 1 ? 2 : 1;
  }

  TileLayout layout_for(int block_queries, int row_tiles, int wanted_warps) const {
    TileLayout layout = {false, depth_, width_, block_queries / (16 * row_tiles), row_tiles};
    // Registers bound the scores of a warp.
    const bool is_crowded = width_ > 128 || math_ == Math::f32;
    deal_keys(layout, teams_for(layout, wanted_warps), is_crowded ? 32 : 64, 16);
    return layout;
  }

  bool suits_warpgroups() const {
    return request_.gpu.has_hopper_kernels() && math_ != Math::f32 && queries_ > 32 && keys_ > 64 &&
           std::min(depth_, width_) > 32 &&
           std::max(depth_, width_) <= (is_half(dtype_) ? 128 : 64);
  }

  std::optional<TileLayout> warpgroup_layout(int block_queries, int wanted_warps) const {
    TileLayout layout = {true, round_up(depth_, 64), round_up(width_, 64), block_queries / 16};
    // Heavy threads leave room for one block of eight warps, however many wait.
    const int64_t teams =
        is_light(layout) ? teams_for(layout, wanted_warps) : 8 / layout.query_warps;
    deal_keys(layout, teams, 64, 64);
    while (layout.teams > 1 && shared_bytes(layout) > request_.gpu.shared_bytes) --layout.teams;
    if (shared_bytes(layout) > request_.gpu.shared_bytes) return std::nullopt;
    return layout;
  }

  /// Shrinks the layout until it fits in shared memory.
  std::optional<TileLayout> fitted(TileLayout layout) const {
    const int64_t resident =
        blocks_for(layout.block_queries()) > request_.gpu.multiprocessors ? 2 : 1;
    while (layout.tile_keys > 32 && shared_bytes(layout) * resident > request_.gpu.shared_bytes) {
      layout.tile_keys -= 16;
    }
    while (shared_bytes(layout) > request_.gpu.shared_bytes) {
      if (layout.teams > 1) {
        layout.teams /= 2;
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

  int bias_window(const TileLayout& layout) const {
    if (bias_kind_ != BiasKind::by_key) return 0;
    return round_up(std::min<int64_t>(attention_.keys.range().max, 2048), layout.round_keys());
  }

  int shared_bytes(const TileLayout& layout) const {
    const auto row_bytes = [&](int columns) {
      return static_cast<int>(byte_size(dtype_, columns)) + (layout.by_warpgroups ? 0 : 16);
    };
    const int tiles =
        layout.block_queries() * row_bytes(layout.depth) +
        layout.stages * layout.round_keys() * (row_bytes(layout.depth) + row_bytes(layout.width));
    const int parts = layout.teams * layout.block_queries() * (4 * layout.width + 16);
    return std::max(tiles + 4 * bias_window(layout), parts);
  }

  void add_operand(KernelWriter& writer, std::string_view name, const Function& operand,
                   const TileLayout& layout) const {
    const std::optional<Access> load = as_load(operand);
    std::string_view source = attention_.is_transposed(operand) ? "transposed" : "computed";
    const bool is_rounded = layout.by_warpgroups && math_ == Math::tf32;
    if (!is_rounded && load && request_.schedule.buffers[load->buffer].dtype == dtype_ &&
        vector_width(*load, column_axis, operand.shape[column_axis], lanes_) == lanes_) {
      source = "copied";
      writer.add_address(name, *load, 3);
    } else {
      writer.add_function(name, operand, column_axis, lanes_);
    }
    writer.add_member(fmt::format("static constexpr Source {}_source = Source::{};", name, source));
  }

  std::string products(const TileLayout& layout) const {
    if (math_ == Math::f32) return "ExactProducts<Problem>";
    return fmt::format("{}Products<Problem, {}>", layout.by_warpgroups ? "Warpgroup" : "Fragment",
                       math_ == Math::tf32 ? "tf32" : storage_type(dtype_));
  }

  KernelTactic tactic_for(const TileLayout& layout) const {
    KernelWriter writer = attention_.writer();
    writer.include("attention_by_tiles.cuh");
    writer.include(layout.by_warpgroups ? "attention_hopper.cuh" : "attention_products.cuh");
    writer.add_constant("depth", layout.depth);
    writer.add_constant("width", layout.width);
    writer.add_constant("query_warps", layout.query_warps);
    writer.add_constant("row_tiles", layout.row_tiles);
    writer.add_constant("teams", layout.teams);
    writer.add_constant("tile_keys", layout.tile_keys);
    writer.add_constant("stages", layout.stages);
    writer.add_constant("bias_window", bias_window(layout));
    constexpr std::array<std::string_view, 4> bias_kinds = {"none", "by_key", "by_position",
                                                            "by_score"};
    writer.add_member(fmt::format("static constexpr Bias bias_kind = Bias::{};",
                                  bias_kinds.at(static_cast<size_t>(bias_kind_))));
    writer.add_member(
        fmt::format("static constexpr bool bias_loads = {};", loads(attention_.bias)));
    writer.add_member(fmt::format("static constexpr bool scale_varies_by_key = {};",
                                  varies(attention_.scale, column_axis)));
    writer.add_member(
        fmt::format("static constexpr bool scale_masks = {};", may_be_zero(attention_.scale)));
    writer.add_member(fmt::format("static constexpr bool skips_masked_tiles = {};",
                                  bias_kind_ != BiasKind::none && keys_ > layout.round_keys()));
    add_operand(writer, "q", attention_.q, layout);
    add_operand(writer, "k", attention_.k, layout);
    add_operand(writer, "v", attention_.v, layout);
    writer.add_function("scale", attention_.scale, column_axis, 4);
    writer.add_function("bias", attention_.bias, column_axis,
                        bias_kind_ == BiasKind::by_key ? 1 : 4);
    if (bias_kind_ == BiasKind::by_position)
      add_level_test(writer, monotone_parts(attention_.bias).value_or(std::vector<Function>()));
    // Blocks of unequal work start in order of size, if all keys fit in the cache together.
    const int64_t all_keys = typical(request_, attention_.batches) * keys_;
    writer.add_member(fmt::format("static constexpr bool interleaves_batches = {};",
                                  bias_kind_ == BiasKind::by_position &&
                                      byte_size(dtype_, all_keys * (depth_ + width_)) < 16 << 20));
    writer.add_epilogue(request_.region.body, 4, /*hoists_constants=*/false,
                        {attention_.batches, attention_.queries});

    Kernel kernel = writer.finish(
        fmt::format("AttentionByTiles<Problem, {}>{{problem}}.run();", products(layout)),
        warp_size * layout.warps(), least_resident(layout));
    kernel.grid = {attention_.batches * ceil_div(attention_.queries, layout.block_queries()),
                   column_blocks_, 1};
    kernel.shared_bytes = shared_bytes(layout);
    return {fmt::format("attention {} queries={}x{} keys={}x{} stages={}",
                        layout.by_warpgroups ? "wgmma" : "tiles", layout.query_warps,
                        16 * layout.row_tiles, layout.teams, layout.tile_keys, layout.stages),
            {std::move(kernel)}};
  }

  /// Whether a thread gets by with 128 registers.
  bool is_light(const TileLayout& layout) const {
    if (layout.by_warpgroups && math_ == Math::tf32) return false;
    const int scores = layout.tile_keys * (bias_kind_ == BiasKind::by_score ? 2 : 1);
    return layout.row_tiles * (scores + layout.width + 4 * layout.depth / lanes_) / 2 <= 96;
  }

  /// Holds light threads to that, which leaves room for more blocks or for the next kernel's.
  int least_resident(const TileLayout& layout) const {
    return is_light(layout) ? std::max(16 / layout.warps(), 1) : 1;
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
