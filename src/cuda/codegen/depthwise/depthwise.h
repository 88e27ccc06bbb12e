#pragma once

#include <vector>

#include "cuda/codegen/kernel_writer.h"

namespace quench::cuda {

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

/// What the kernels for a depthwise convolution have in common.
struct Depthwise {
  explicit Depthwise(const TacticRequest& request);

  int taps() const { return down.window * across.window; }
  /// With the members of a DepthwiseProblem.
  KernelWriter writer(int threads, int vector_width, int strip, int lines) const;

  const TacticRequest& request;
  const ConvTask& task;
  int channels;
  int element_bytes;
  int piece_bytes;  ///< The most that one aligned load of the input can take.
  SpatialAxis across;
  SpatialAxis down;  ///< A batch of sequences is an image whose lines do not mix.
  SpatialAxis images;
};

// Each gives up to `count` tactics, the likeliest first.

std::vector<KernelTactic> tiled_depthwise_tactics(const Depthwise& depthwise, int count);
/// None unless the weights fit in registers and there is enough work to fill the chip.
std::vector<KernelTactic> sliding_depthwise_tactics(const Depthwise& depthwise, int count);

}  // namespace quench::cuda
