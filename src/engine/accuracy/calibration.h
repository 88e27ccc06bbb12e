#pragma once

#include <quench/quench.h>

namespace quench {

/// For an INT8 build: none if the model is quantized already, else those given, else those of the
/// fitted samples. Throws Error if it has none of these.
Scales scales_for(const Model& model, std::span<const Sample> samples, const BuildOptions& options);

}  // namespace quench
