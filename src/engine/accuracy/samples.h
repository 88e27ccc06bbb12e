#pragma once

#include <quench/quench.h>

#include "base/tensor.h"
#include "onnx/model.h"

namespace quench {

// These share the elements.
Array to_array(const Tensor& tensor);
Tensor to_tensor(const Array& array);

/// Floats of another width are converted, and so are integers that fit. A tensor of another family
/// is left as it is.
Tensor to_width(const Tensor& tensor, DType dtype, std::string_view input);

/// The samples as the model takes them, each with a name: in its types, with a batch axis, and cut
/// to a fixed batch size. Throws Error, naming the one that does not fit.
std::vector<Sample> fit_samples(const onnx::Model& model, std::span<const Sample> samples);

/// Calls `use`, and names the sample in any Error.
void with_sample(const Sample& sample, const std::function<void(const Feeds&)>& use);

/// Whether generate_feeds made them all.
bool are_generated(const Feeds& feeds);

/// The narrowest that has them all, tuned for the first.
Profile profile_for(std::span<const Sample> samples);

/// For the engines that are built along the way: they report nothing but warnings.
LoadOptions quiet(const LoadOptions& options);

}  // namespace quench
