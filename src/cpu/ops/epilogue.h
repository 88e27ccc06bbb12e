#pragma once

#include <optional>
#include <vector>

#include "cpu/step/step.h"
#include "cpu/tiles/tile_program.h"

namespace quench::cpu {

/// The body that follows a product, in two parts. The kernel does the first to sums that are still
/// in registers: biases, residuals, bounds, a gate, and often the store, whose cache misses
/// then hide behind the next multiplications. A tile program does the rest, if there is any.
class Epilogue {
 public:
  /// If the kernel cannot finish sums, all is left to the rest.
  Epilogue(const Body& body, std::span<const Buffer> buffers, bool kernel_finishes = true);

  /// At row and column 0. It has an `out` only if there is no rest.
  Finish finish(const Frame& frame) const;
  bool is_all_in_kernel() const { return out_.has_value(); }
  const TileProgram& rest() const { return rest_; }
  /// Those that it reads or writes, after `others`.
  std::vector<int> buffers(std::vector<int> others) const {
    return rest_.buffers(std::move(others));
  }

 private:
  /// Of f32, with adjacent columns.
  struct Matrix {
    int buffer = 0;
    Expr offset;
    Expr pitch;
  };

  static std::optional<Matrix> as_matrix(const Access& access, std::span<const Buffer> buffers);
  /// Whether the kernel can do this too, to the value of instruction `sums`. If so, it will.
  bool take(const Body& body, const Instruction& user, int sums, std::span<const Buffer> buffers);

  std::vector<Matrix> addends_;
  std::optional<float> least_;
  std::optional<float> greatest_;
  std::optional<Gate> gate_;
  std::optional<Matrix> out_;
  /// What the kernel has taken over is dead code in it, which still names its buffers.
  TileProgram rest_;
};

}  // namespace quench::cpu
