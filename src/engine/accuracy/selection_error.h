#pragma once

#include "base/tensor.h"

/// How far some scores would have to move for a choice among them to be right, as a relative L2
/// error. It is 0 for the right choice, small where near-ties went the other way, and infinite for
/// indices that are repeated or out of range.
namespace quench {

/// `indices` are those of a TopK, or of an ArgMax or ArgMin.
double top_k_error(const Tensor& scores, int64_t axis, bool largest, const Tensor& indices);

/// The operands of a NonMaxSuppression.
struct Suppression {
  Tensor boxes;
  Tensor scores;
  bool centred = false;
  double most_per_class = 0;
  double iou_threshold = 0;
  double score_threshold = 0;
};

/// An overlap on the wrong side of its threshold counts by its distance from it.
double suppression_error(const Suppression& problem, const Tensor& indices);

}  // namespace quench
