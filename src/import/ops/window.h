#pragma once

#include "import/formulas.h"
#include "import/onnx_node.h"

/// What convolutions and pools share. Tensors here are ONNX's: [batch, channels, spatial..].
namespace quench::importer {

/// A window and how it moves.
struct Sliding : Window {
  Shape kernel;

  int rank() const { return static_cast<int>(kernel.size()); }
  Expr span(int axis) const { return (kernel[axis] - 1) * dilations[axis] + 1; }
  /// How many places the window takes on each axis.
  Shape places(Graph& graph, const Shape& spatial, bool ceil_mode = false) const;
  /// The input coordinate of one tap of the window at one place.
  Expr coordinate(int axis, const Expr& place, const Expr& tap) const {
    return place * strides[axis] + tap * dilations[axis] - pads_before[axis];
  }
};

/// Reads "strides", "dilations" and "pads".
Sliding explicit_sliding(const OnnxNode& node, Shape kernel);
/// Reads "auto_pad" too, for an input of that spatial shape.
Sliding sliding_over(const OnnxNode& node, Shape kernel, const Shape& spatial);
std::string auto_pad_of(const OnnxNode& node);

/// The spatial sizes of a convolution's weight.
Shape kernel_of(Value weight);
/// Conv, with the node's attributes and no bias.
Value convolve(const OnnxNode& node, Value x, Value weight);
/// Adds input `i`, if it is there, to each channel.
Value add_bias(const OnnxNode& node, int i, Value y);

}  // namespace quench::importer
