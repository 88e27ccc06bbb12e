#pragma once

#include <optional>
#include <vector>

#include "cuda/codegen/kernel_writer.h"

/// Finding, at run time, the rectangles of a function's last two axes on which it is constant.
///
/// A value that is monotone along each axis has its extremes at a rectangle's corners, so it is
/// constant if it is the same at all four. A causal mask is a function of one such comparison.
namespace quench::cuda {

/// The monotone values in a function, each as a function of its own. Together with what it loads
/// for each column, such as a padding mask, they determine it. Empty if it varies along those axes
/// in any other way.
std::optional<std::vector<Function>> monotone_parts(const Function& function);

/// `bool is_uniform(index_t batch, index_t top, index_t bottom, index_t left, index_t right)`, for
/// the parts of a function of three axes. The bounds are inclusive.
void add_uniformity_test(KernelWriter& writer, const std::vector<Function>& parts);

}  // namespace quench::cuda
