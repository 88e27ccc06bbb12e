#pragma once

#include <span>
#include <vector>

#include "ir/query.h"
#include "ir/recipes.h"
#include "passes/requested_precision.h"

namespace quench {

/// Which float32 values may lie outside the range of a half type. See docs/numerics.md, rule 6.
///
/// Inputs are taken to be of ordinary size, and so is what products make of them. A value leaves
/// that range through a constant, a wide integer, a power or an exponential. It comes back through
/// a norm, a logarithm or a bounded function, or where intervals prove that it fits.
///
/// BF16 lacks only the very ends of float32's range. A value gets there through a constant, such as
/// the least float in a mask.
class HalfRange {
 public:
  /// The inputs at these positions are not of ordinary size.
  HalfRange(const Graph& graph, DType half, const std::vector<int>& wide_inputs);

  /// Operands first. `normalises` says whether the node is the last step of a norm or a softmax.
  void add(Value node, bool normalises);
  /// Instead, for the sums of a product of codes times their scales.
  void add_scaled_sums(Value node);
  bool is_exceeded_by(Value value) const { return facts_[value].huge || facts_[value].tiny; }
  bool is_only_tiny(Value value) const { return facts_[value].tiny && !facts_[value].huge; }

 private:
  struct Facts {
    bool huge = false;  ///< Some element may overflow.
    bool tiny = false;  ///< All elements may underflow.
  };

  Facts of_pointwise(Value node, ScalarOp op) const;
  Facts of_any(std::span<const Value> values) const;

  bool is_bf16_;
  ir::NodeMap<Facts> facts_;
};

/// Of the half types that were asked of any node, the one with the smaller range.
std::optional<DType> narrowest_half(const Precisions& precisions);

inline constexpr double smallest_normal_half = 6.2e-5;

/// On which side of FP16's normal numbers a fixed value's greatest finite magnitude lies.
ir::RangeAnswer compare_with_half(Value fixed);
/// Whether the magnitude is finite, and neither 0 nor that of a normal FP16 number.
bool half_cannot_hold(double magnitude);

/// Whether the node is a function whose results are small whatever its operand is.
bool is_bounded(Value node);
/// Whether the node is a power or an exponential.
bool grows_fast(Value node);

/// Whether a fixed value is made from a constant that would underflow in FP16 as a whole.
/// Codes never are.
bool derives_from_tiny_constant(Value value);

}  // namespace quench
