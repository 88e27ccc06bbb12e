#pragma once

#include <span>
#include <vector>

#include "schedule/schedule.h"

/// Single GEMMs, spelled as schedules, for the tests and the benchmark of their kernels.
namespace quench::testing {

/// What follows the GEMM. All but `none` add a bias. `norm` first divides by the standard deviation
/// of the row of a matrix.
enum class Tail : std::uint8_t { none, relu, residual, gelu, norm };

struct GemmCase {
  /// The buffers. `b` and `bias` are constants without data, and the others are temporaries.
  enum : std::uint8_t { a, b, bias, residual, result };

  Schedule schedule;  ///< Has the one region.
  Tail tail = Tail::none;

  const Region& region() const { return schedule.regions.front(); }
  /// Relative, in the L2 norm. For TF32 it lets operands be rounded, but not truncated.
  double tolerance() const;
  /// From the definition of the task. `buffers` has the contents of all but the result.
  double expected(std::span<const Tensor> buffers, std::span<const int64_t> symbols,
                  int64_t position) const;
};

/// Row-major, but with the axes in memory in this order, if one is given.
Strided laid_out(const Shape& shape, const std::vector<int>& order = {});

GemmCase matmul_case(Math math, Strided a, Strided b, Tail tail = Tail::none);

/// Pads both ends alike. Empty strides and dilations are all 1, and empty pads are half a window.
GemmCase conv_case(Math math, const Shape& x, const Dims& w, Tail tail = Tail::relu,
                   op::Conv conv = {});

}  // namespace quench::testing
