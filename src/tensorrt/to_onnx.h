#pragma once

#include <cstdint>
#include <string>

#include "onnx/model.h"
#include "tensorrt/network.h"

namespace quench::tensorrt {

enum class WeightsUse : std::uint8_t { borrow, copy };

/// The parsed model with its edits, and the nodes of the added layers that the outputs need.
/// Tensors go by their keys.
onnx::Model to_onnx(const Network& network, Deduction& deduction, WeightsUse use);

/// Of a parsed layer, with its present name and inputs.
onnx::Node edited_node(const Network& network, LayerId id);
/// What the layer is called, if its node has no name.
std::string unnamed_node_name(const std::string& first_output);

}  // namespace quench::tensorrt
