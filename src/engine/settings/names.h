#pragma once

#include <quench/quench.h>

#include <string>
#include <string_view>
#include <vector>

/// Wording that the engine's messages share.
namespace quench {

std::string shape_text(const Dims& shape);       ///< "[1,3,224]"
std::string shape_text(const TensorInfo& info);  ///< "[batch,3,224]"
/// "x=[1,3], mask=[1]". Of many inputs with one shape it names only the first.
std::string shapes_text(const std::vector<TensorInfo>& inputs, const std::vector<Dims>& shapes);

/// Each in quotes, but only the first few of many.
std::string names_text(const std::vector<std::string>& names);

/// Throws Error, listing the inputs, if none has that name.
size_t input_position(const std::vector<TensorInfo>& inputs, std::string_view name);

std::string lower_case(std::string_view text);

}  // namespace quench
