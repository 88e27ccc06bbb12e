#pragma once

#include "cpu/ops/product.h"
#include "cpu/simd/dot_products.h"

/// The blocked product of bytes and fixed, signed bytes. It adds in int32, and gives the body
/// floats.
namespace quench::cpu {

/// Whether a task with these operands can use it. Any other multiplies its bytes as floats.
bool suits_integer_kernels(Math math, const Strided& a, const Strided& b,
                           std::span<const Buffer> buffers);

/// As FloatPanels, for one such product.
class IntegerPanels {
 public:
  using Term = uint8_t;
  static constexpr bool finishes_sums = false;

  /// `b` is [n, k], after any axes of size 1.
  IntegerPanels(StepList& steps, const Strided& b, Math math);

  static Strided rows_of(StepList& /*steps*/, const Strided& a) { return a; }
  std::string_view tactic(std::string_view /*plain*/) const { return tactic_; }
  int buffer() const { return buffer_; }
  void multiply(const Product<Term>& product, const Epilogue& body, const Frame& frame) const;

 private:
  const DotKernels& kernels_;
  std::string tactic_;
  bool has_signed_rows_;
  int buffer_;
};

}  // namespace quench::cpu
