#pragma once

#include <cstdint>

namespace quench {

/// What the passes and the scheduler need to know about a device.
struct Target {
  /// Products want their channel counts to be multiples of this.
  int channel_multiple = 1;
  /// Independent pieces of work that fill the device. Long reductions with fewer are split.
  int64_t parallelism = 1;
  /// The longest row whose reductions and their uses are worth keeping in one kernel.
  int64_t longest_fused_row = 1 << 16;
  /// Whether packed weights are laid out for tensor cores, rather than for vectors of columns.
  bool has_tensor_cores = false;
  /// Whether depthwise convolutions become ordinary fused reductions.
  bool depthwise_as_reduction = false;
  /// Whether the scale of a norm is better applied to the result of the product that follows.
  bool norms_after_products = false;
  /// Whether a convolution of repeated pixels is better run on the originals, once for each phase.
  bool convolves_before_upsampling = false;
  /// Whether a product's epilogue can combine two adjacent columns, as a gated layer needs.
  bool pairs_columns = false;
  /// Whether attention for few queries can copy a KV cache to its output while reading it.
  bool attention_copies_cache = false;
  /// Whether products take FP8 operands. If not, those are halves, which hold the same numbers.
  bool multiplies_fp8 = true;

  static Target cpu() { return {}; }
  static Target gpu(int multiprocessors = 132) {
    return {.channel_multiple = 8,
            .parallelism = int64_t{multiprocessors} * 1024,
            .longest_fused_row = 8192,
            .has_tensor_cores = true,
            .depthwise_as_reduction = true,
            .norms_after_products = true,
            .convolves_before_upsampling = true,
            .pairs_columns = true,
            .attention_copies_cache = true};
  }
};

}  // namespace quench
