#pragma once

#include <quench/quench.h>

#include <vector>

/// Runs whose inputs come by name.
namespace quench {

/// Throws Error for a name that is not an input's.
void check_names(const Feeds& feeds, const std::vector<TensorInfo>& inputs);
/// Throws Error if it is missing, or has another type.
const Array& feed_for(const Feeds& feeds, const TensorInfo& input);
/// Adds each output to `results`, in new host memory.
OutputAllocator allocate_into(std::vector<Array>& results, const std::vector<TensorInfo>& outputs);

}  // namespace quench
