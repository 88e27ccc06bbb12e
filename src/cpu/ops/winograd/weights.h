#pragma once

#include "cpu/ops/winograd/geometry.h"

namespace quench::cpu::winograd {

/// From panels[panel, outer tap, tap, channel, column] to [point, panel, outer tap, channel,
/// column].
Bytes transform_weights(const Geometry& geometry, const float* panels);

}  // namespace quench::cpu::winograd
