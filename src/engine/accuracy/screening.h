#pragma once

#include <map>
#include <span>
#include <string>

#include "engine/build/internals.h"

/// A few layers cause most of INT8's error, and nothing about them shows it but trying.
namespace quench {

/// By tensor: about how much its readers multiply.
using Workloads = std::map<std::string, double>;

/// Without the tensors whose readers do so little, as a classifier after pooling does, that bytes
/// cannot make the model faster.
Workloads without_trifles(Workloads tensors);

/// Rounds each tensor alone, and drops the scales of those that harm the outputs far more than the
/// others do, as long as nearly all the work stays in the plan's precision, INT8 or FP8.
void drop_harmful_scales(Plan plan, const Workloads& tensors, std::span<const Feeds> samples,
                         const std::shared_ptr<Device>& device, const LoadOptions& options,
                         Scales& scales);

}  // namespace quench
