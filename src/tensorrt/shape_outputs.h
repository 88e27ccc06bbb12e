#pragma once

#include "tensorrt/metadata.h"
#include "tensorrt/network.h"

/// TensorRT gives the values of a shape output before the run, when an engine knows only shapes. So
/// the model has an empty tensor in its place, whose first size is 0 and whose others are the
/// values.
namespace quench::tensorrt {

/// Makes that replacement, and notes each output's true rank.
void encode_shape_outputs(Network& network, PlanMetadata& metadata);

/// Writes the values that such a shape stands for.
void decode_shape_output(const Dims& encoded, DType dtype, void* address);

}  // namespace quench::tensorrt
