#pragma once

#include <quench/precision.h>

#include <vector>

#include "ir/graph.h"

namespace quench {

/// Orders precisions by how much they keep: fp8, int8, bf16, fp16, tf32, fp32.
int fidelity(Precision precision);
inline bool is_wide(Precision precision) {
  return precision == Precision::fp32 || precision == Precision::tf32;
}
inline bool is_quantized(Precision precision) {
  return precision == Precision::int8 || precision == Precision::fp8;
}

inline constexpr double largest_half = 65504;

/// For products, by their first output: the mean of each channel of the input, on typical data.
using InputMeans = std::map<std::string, std::vector<float>>;

/// Positions among a segment's ports. See boundaries.h.
struct Boundary {
  std::vector<int> inputs_beyond_half;
  std::vector<int> outputs_feeding_decisions;
};

/// The precision that was asked for, node by node.
struct Precisions {
  /// int8 and fp8 leave the rest in fp16.
  Precisions(Precision precision = Precision::fp32)  // NOLINT(google-explicit-constructor)
      : floats(is_quantized(precision) ? Precision::fp16 : precision),
        quantizes(is_quantized(precision)) {}

  /// What was asked of this node alone, if anything. Never int8 or fp8.
  NodePrecision pinned(const OriginPtr& origin) const;
  Precision arithmetic(const OriginPtr& origin) const {
    return pinned(origin).arithmetic.value_or(floats);
  }
  /// The origin for one node that does the work of two: `a`, unless more was asked of `b`.
  const OriginPtr& stricter(const OriginPtr& a, const OriginPtr& b) const;

  Precision floats;
  bool quantizes;  ///< Whether int8 or fp8 was asked for. Quantizing is then no decision.
  /// Whether float weights are quantized too. If not, the model says all that is.
  bool quantizes_weights = false;
  InputMeans input_means;      ///< With these, the biases make up for the rounding of weights.
  bool multiplies_fp8 = true;  ///< As Target has it.
  NodePrecisions nodes;
  Boundary boundary;
};

/// Whether fp16 was asked of any node.
bool uses_f16(const Precisions& precisions);

}  // namespace quench
