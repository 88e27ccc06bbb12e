// Chooses tiles for kernels/depthwise_tiled.cuh.

#include <algorithm>
#include <cmath>

#include "cuda/codegen/depthwise/depthwise.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

constexpr int most_depthwise_threads = 512;

/// A block's results: `lines` of `strips` x `strip` pixels.
struct DepthwiseTiles {
  int vector_width = 2;
  int strip = 1;
  int strips = 1;
  int lines = 1;
  int block_channels = 8;

  int threads() const {
    return static_cast<int>(divide_up(block_channels / vector_width * lines * strips, warp_size)) *
           warp_size;
  }
};

class TiledPlanner {
 public:
  explicit TiledPlanner(const Depthwise& depthwise)
      : depthwise_(depthwise),
        request_(depthwise.request),
        down_(depthwise.down),
        across_(depthwise.across) {}

  std::vector<KernelTactic> tactics(int count) const {
    std::vector<std::pair<double, DepthwiseTiles>> ranked;
    for_each_tiling([&](const DepthwiseTiles& tiles) {
      if (fits(tiles)) ranked.emplace_back(cycles(tiles), tiles);
    });
    std::ranges::stable_sort(ranked, {}, &std::pair<double, DepthwiseTiles>::first);
    std::vector<KernelTactic> tactics;
    while (!ranked.empty() && std::ssize(tactics) < count) {
      const DepthwiseTiles best = ranked.front().second;
      tactics.push_back(write(best));
      std::erase_if(ranked, [&](const auto& other) {
        return other.second.vector_width == best.vector_width && other.second.strip == best.strip;
      });
    }
    return tactics;
  }

 private:
  template <typename Visit>
  void for_each_tiling(Visit visit) const {
    for (const int block_channels : {8, 16, 24, 32, 40, 48, 64, 128}) {
      for (const int vector_width : {2, 4, 8}) {
        for (const int strip : {1, 2, 4, 5, 7, 8}) {
          for (const int strips : {1, 2, 4, 8}) {
            for (const int lines : {1, 2, 4, 7, 8, 14, 16}) {
              visit({vector_width, strip, strips, lines, block_channels});
            }
          }
        }
      }
    }
  }

  int pixel_bytes(const DepthwiseTiles& tiles) const {
    return tiles.block_channels * depthwise_.element_bytes;
  }

  /// Padded so that the lines which one warp reads have no bank conflicts.
  int line_bytes(const DepthwiseTiles& tiles) const {
    const int used = across_.span(tiles.strips * tiles.strip) * pixel_bytes(tiles);
    for (int bytes = used; bytes < used + 128; bytes += widest_access) {
      if ((bytes * down_.stride - pixel_bytes(tiles)) % 128 == 0) return bytes;
    }
    return used;
  }

  int weights_offset(const DepthwiseTiles& tiles) const {
    return down_.span(tiles.lines) * line_bytes(tiles);
  }
  static int weights_pitch(const DepthwiseTiles& tiles) { return tiles.block_channels + 4; }

  int shared_bytes(const DepthwiseTiles& tiles) const {
    return weights_offset(tiles) + depthwise_.taps() * weights_pitch(tiles) * 4;
  }

  int registers(const DepthwiseTiles& tiles) const {
    return (across_.span(tiles.strip) + 2 * tiles.strip) * tiles.vector_width + 32;
  }

  bool fits(const DepthwiseTiles& tiles) const {
    return tiles.threads() <= most_depthwise_threads && registers(tiles) <= 128 &&
           tiles.threads() * depthwise_.piece_bytes >= pixel_bytes(tiles) &&
           tiles.vector_width * depthwise_.element_bytes <= widest_access &&
           shared_bytes(tiles) <= std::min(request_.gpu.shared_bytes, 100 << 10);
  }

  Expr blocks(const DepthwiseTiles& tiles) const {
    return depthwise_.images.size * ceil_div(down_.size, tiles.lines) *
           ceil_div(across_.size, tiles.strips * tiles.strip) *
           divide_up(depthwise_.channels, tiles.block_channels);
  }

  /// A guess, from the instructions and bytes of the busiest multiprocessor.
  double cycles(const DepthwiseTiles& tiles) const {
    constexpr double latency = 1200;
    constexpr double bytes_per_cycle = 40;
    const double waves =
        real(divide_up(typical(request_, blocks(tiles)), request_.gpu.multiprocessors));
    const double blocks_per_sm =
        std::min({real(request_.gpu.shared_bytes / shared_bytes(tiles)),
                  real(65536 / registers(tiles) / tiles.threads()), waves});
    const double pixels = down_.span(tiles.lines) * across_.span(tiles.strips * tiles.strip);
    const double copies = pixels * pixel_bytes(tiles) / depthwise_.piece_bytes;
    const double line = across_.span(tiles.strip) * (tiles.vector_width + 1) +
                        across_.window * (tiles.strip * tiles.vector_width + 2);
    const double instructions =
        80 + down_.window * line + tiles.strip * (10 + 3 * tiles.vector_width) +
        (16 * copies + 10 * depthwise_.taps() * tiles.block_channels) / tiles.threads();
    const double issue = instructions * waves * tiles.threads() / 128;
    // Memory moves in sectors, and best in whole lines.
    const double bytes = (pixels + 2 * tiles.lines * tiles.strips * tiles.strip) *
                         real(divide_up(pixel_bytes(tiles), 32) * 32 + 16);
    return std::hypot(issue, waves * bytes / bytes_per_cycle) +
           waves / std::max(blocks_per_sm, 1.0) * (latency + instructions);
  }

  KernelTactic write(const DepthwiseTiles& tiles) const {
    KernelWriter writer =
        depthwise_.writer(tiles.threads(), tiles.vector_width, tiles.strip, tiles.lines);
    writer.include("depthwise_tiled.cuh");
    writer.add_constant("strips", tiles.strips);
    writer.add_constant("block_channels", tiles.block_channels);
    writer.add_constant("piece_bytes", depthwise_.piece_bytes);
    writer.add_constant("line_bytes", line_bytes(tiles));
    writer.add_constant("weights_offset", weights_offset(tiles));
    writer.add_constant("weights_pitch", weights_pitch(tiles));
    Kernel kernel = writer.finish("TiledDepthwise<Problem>(problem).run();", tiles.threads());
    kernel.grid[0] = blocks(tiles);
    kernel.shared_bytes = shared_bytes(tiles);
    kernel.is_reversible = true;
    return {fmt::format("depthwise {}x{}x{} strip={}x{}", tiles.lines, tiles.strips * tiles.strip,
                        tiles.block_channels, tiles.strip, tiles.vector_width),
            {std::move(kernel)}};
  }

  const Depthwise& depthwise_;
  const TacticRequest& request_;
  const SpatialAxis& down_;
  const SpatialAxis& across_;
};

}  // namespace

std::vector<KernelTactic> tiled_depthwise_tactics(const Depthwise& depthwise, int count) {
  return TiledPlanner(depthwise).tactics(count);
}

}  // namespace quench::cuda
