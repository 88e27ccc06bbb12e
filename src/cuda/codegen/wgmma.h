#pragma once

#include <string_view>

#include "cuda/codegen/kernel_writer.h"

namespace quench::cuda {

/// One wgmma: accumulators[64, width] (+)= left[64, k] * right, where k is 32 bytes.
struct Wgmma {
  Math math = Math::f16;
  int width = 8;
  bool left_in_registers = false;  ///< Else it is a descriptor, as `right` always is.
  bool right_transposed = false;   ///< Halves only: [k, width] rather than [width, k].
  bool weights_on_left = false;    ///< Of two kinds of byte, the weights are the signed one.
};

/// The type that kernels/tensor_core.cuh has for it.
std::string_view mma_type(Math math);

/// `template <bool accumulates = true> static void name(accumulators, left, right)`. Each width is
/// an instruction of its own, so its text and registers have to be spelled out.
void add_wgmma(KernelWriter& writer, std::string_view name, const Wgmma& wgmma);

}  // namespace quench::cuda
