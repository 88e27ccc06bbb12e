#pragma once

#include <initializer_list>
#include <string_view>

#include "import/formulas.h"
#include "import/onnx_node.h"

/// The optional inputs and attributes of ONNX Runtime's operators.
namespace quench::importer {

/// With input `i`, if it is there.
Value plus_input(const OnnxNode& node, Value x, int i);

// For what would change the result, and is not written.

void refuse_input(const OnnxNode& node, int i);
/// The inputs after the first `inputs`, and the attributes `flags` where they are positive.
void refuse_extras(const OnnxNode& node, int inputs, std::initializer_list<std::string_view> flags);

}  // namespace quench::importer
