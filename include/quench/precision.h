#pragma once

#include <quench/types.h>

#include <map>
#include <optional>
#include <string>
#include <utility>

namespace quench {

/// Where one ONNX node departs from the engine's precision.
struct NodePrecision {
  /// How its products multiply. Anything but int8 and fp8 keeps it from being quantized.
  std::optional<Precision> arithmetic;
  /// How its values are stored. If absent, this follows `arithmetic`.
  std::optional<Precision> result;

  bool operator==(const NodePrecision& other) const {
    return arithmetic == other.arithmetic && result == other.result;
  }
  bool operator!=(const NodePrecision& other) const { return !(*this == other); }
};

/// By the name of the node's first output. A node's subgraphs and function body follow it.
using NodePrecisions = std::map<std::string, NodePrecision>;

/// For INT8 and FP8 alike, by tensor name: the magnitude at which the tensor saturates, over 127.
struct Scales : std::map<std::string, float> {
  using map::map;
  Scales(map values) : map(std::move(values)) {}  // NOLINT(google-explicit-constructor)

  /// Such scales serve for timing, but not for results. Plans and calibration caches keep this.
  bool from_generated_inputs = false;
};

/// How an INT8 scale follows from a tensor's values. FP8 gains nothing by clipping.
enum class Calibration : std::uint8_t {
  least_error,  ///< Clips where clipping and rounding together lose the least.
  entropy,      ///< Clips where the distribution changes the least.
  min_max,      ///< Clips nothing.
};

}  // namespace quench
