// Chooses tiles for kernels/depthwise.cuh, and writes its Problem.

#include <algorithm>
#include <cmath>

#include "cuda/codegen/kernel_writer.h"
#include "cuda/codegen/sizing.h"
#include "passes/depthwise.h"

namespace quench::cuda {
namespace {

constexpr int most_depthwise_threads = 512;

/// One spatial axis, and the defaults of one that is absent.
struct SpatialAxis {
  Expr size = 1;
  Expr input_size = 1;
  Expr pitch;
  Expr pad;
  int window = 1;
  int stride = 1;

  int span(int pixels) const { return (pixels - 1) * stride + window; }
};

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

class DepthwisePlanner {
 public:
  explicit DepthwisePlanner(const TacticRequest& request)
      : request_(request),
        task_(std::get<ConvTask>(request.region.task)),
        channels_(static_cast<int>(task_.conv.groups)),
        element_bytes_(static_cast<int>(byte_size(buffer_of(task_.x).dtype))),
        piece_bytes_(element_bytes_ * widest_vector(access_of(task_.x),
                                                    std::ssize(task_.x.shape) - 1, channels_,
                                                    widest_access / element_bytes_)),
        across_(axis(task_.x.shape.size() - 2)),
        // A batch of sequences is an image whose lines do not mix.
        down_(axis(task_.x.shape.size() - 3)),
        images_(task_.x.shape.size() == 4 ? axis(0) : SpatialAxis()) {}

  std::vector<KernelTactic> tactics() const {
    std::vector<std::pair<double, DepthwiseTiles>> ranked;
    for_each_tiling([&](const DepthwiseTiles& tiles) {
      if (fits(tiles)) ranked.emplace_back(cycles(tiles), tiles);
    });
    std::ranges::stable_sort(ranked, {}, &std::pair<double, DepthwiseTiles>::first);
    std::vector<KernelTactic> tactics;
    while (!ranked.empty() && std::ssize(tactics) <= std::min(request_.effort, 4)) {
      const DepthwiseTiles best = ranked.front().second;
      tactics.push_back(write(best));
      std::erase_if(ranked, [&](const auto& other) {
        return other.second.vector_width == best.vector_width && other.second.strip == best.strip;
      });
    }
    return tactics;
  }

 private:
  const Buffer& buffer_of(const Strided& operand) const {
    return request_.schedule.buffers[operand.buffer];
  }

  SpatialAxis axis(size_t i) const {
    SpatialAxis axis = {task_.result[i], task_.x.shape[i], task_.x.strides[i]};
    if (i == 0) return axis;
    axis.pad = task_.conv.pads[i - 1];
    axis.window = static_cast<int>(task_.w.shape[i].constant());
    axis.stride = static_cast<int>(task_.conv.strides[i - 1]);
    return axis;
  }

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
    return tiles.block_channels * element_bytes_;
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
  int taps() const { return down_.window * across_.window; }

  int shared_bytes(const DepthwiseTiles& tiles) const {
    return weights_offset(tiles) + taps() * weights_pitch(tiles) * 4;
  }

  int registers(const DepthwiseTiles& tiles) const {
    return (across_.span(tiles.strip) + 2 * tiles.strip) * tiles.vector_width + 32;
  }

  bool fits(const DepthwiseTiles& tiles) const {
    return tiles.threads() <= most_depthwise_threads && registers(tiles) <= 128 &&
           tiles.threads() * piece_bytes_ >= pixel_bytes(tiles) &&
           tiles.vector_width * element_bytes_ <= widest_access &&
           shared_bytes(tiles) <= std::min(request_.gpu.shared_bytes, 100 << 10);
  }

  Expr blocks(const DepthwiseTiles& tiles) const {
    return images_.size * ceil_div(down_.size, tiles.lines) *
           ceil_div(across_.size, tiles.strips * tiles.strip) *
           divide_up(channels_, tiles.block_channels);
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
    const double copies = pixels * pixel_bytes(tiles) / piece_bytes_;
    const double line = across_.span(tiles.strip) * (tiles.vector_width + 1) +
                        across_.window * (tiles.strip * tiles.vector_width + 2);
    const double instructions =
        80 + down_.window * line + tiles.strip * (10 + 3 * tiles.vector_width) +
        (16 * copies + 10 * taps() * tiles.block_channels) / tiles.threads();
    const double issue = instructions * waves * tiles.threads() / 128;
    // Memory moves in sectors, and best in whole lines.
    const double bytes = (pixels + 2 * tiles.lines * tiles.strips * tiles.strip) *
                         real(divide_up(pixel_bytes(tiles), 32) * 32 + 16);
    return std::hypot(issue, waves * bytes / bytes_per_cycle) +
           waves / std::max(blocks_per_sm, 1.0) * (latency + instructions);
  }

  void add_sizes(KernelWriter& writer) const {
    writer.add_constant("channels", channels_);
    writer.add_constant("window_height", down_.window);
    writer.add_constant("window_width", across_.window);
    writer.add_constant("stride_down", down_.stride);
    writer.add_constant("stride_across", across_.stride);
    writer.add_size("images", images_.size);
    writer.add_size("height", down_.size);
    writer.add_size("width", across_.size);
    writer.add_size("input_height", down_.input_size);
    writer.add_size("input_width", across_.input_size);
    writer.add_size("pad_above", down_.pad);
    writer.add_size("pad_before", across_.pad);
  }

  void add_operands(KernelWriter& writer) const {
    writer.add_member(fmt::format("using Element = {};", storage_type(buffer_of(task_.x).dtype)));
    writer.add_constant("piece_bytes", piece_bytes_);
    writer.add_constant("constant_weights",
                        buffer_of(task_.w).kind == Buffer::Kind::constant ? 1 : 0);
    writer.add_method("const Element* weights()",
                      fmt::format("    return {} + ({});\n", writer.pointer_to(task_.w.buffer),
                                  writer.text_of(task_.w.offset)));
    writer.add_method("const Element* input(index_t image, index_t y, index_t x)",
                      fmt::format("    return {} + ({} + image * ({}) + y * ({}) + x * ({}));\n",
                                  writer.pointer_to(task_.x.buffer), writer.text_of(task_.x.offset),
                                  writer.text_of(images_.pitch), writer.text_of(down_.pitch),
                                  writer.text_of(across_.pitch)));
  }

  KernelTactic write(const DepthwiseTiles& tiles) const {
    KernelWriter writer(request_.schedule, request_.region);
    writer.include("depthwise.cuh");
    add_sizes(writer);
    add_operands(writer);
    writer.add_constant("threads", tiles.threads());
    writer.add_constant("vector_width", tiles.vector_width);
    writer.add_constant("strip", tiles.strip);
    writer.add_constant("strips", tiles.strips);
    writer.add_constant("lines", tiles.lines);
    writer.add_constant("block_channels", tiles.block_channels);
    writer.add_constant("line_bytes", line_bytes(tiles));
    writer.add_constant("weights_offset", weights_offset(tiles));
    writer.add_constant("weights_pitch", weights_pitch(tiles));
    writer.add_epilogue(request_.region.body, tiles.vector_width, /*hoists_constants=*/true);

    Kernel kernel = writer.finish("Depthwise<Problem>(problem).run();", tiles.threads());
    kernel.grid[0] = blocks(tiles);
    kernel.shared_bytes = shared_bytes(tiles);
    kernel.is_reversible = true;
    return {fmt::format("depthwise {}x{}x{} strip={}x{}", tiles.lines, tiles.strips * tiles.strip,
                        tiles.block_channels, tiles.strip, tiles.vector_width),
            {std::move(kernel)}};
  }

  const TacticRequest& request_;
  const ConvTask& task_;
  int channels_;
  int element_bytes_;
  int piece_bytes_;
  SpatialAxis across_;
  SpatialAxis down_;
  SpatialAxis images_;
};

}  // namespace

std::vector<KernelTactic> depthwise_tactics(const TacticRequest& request) {
  const auto* task = std::get_if<ConvTask>(&request.region.task);
  if (task == nullptr || !is_plain_depthwise(task->conv, task->w.shape)) return {};
  return DepthwisePlanner(request).tactics();
}

}  // namespace quench::cuda
