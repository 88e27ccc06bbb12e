#pragma once

#include "cpu/step/step.h"
#include "cpu/tiles/tile_program.h"

namespace quench::cpu {

/// The body as a nest of two loops. `result` has the type `window_dtype`.
Nest nest_of(const Body& body, DType window_dtype = DType::f32);

/// Splits the loops so that as many accesses as can be are linear in them.
Nest split_loops(Nest nest);

/// Runs a nest that has no window. The loops are split, reordered and tiled to suit its accesses.
StepPtr make_loops(const Nest& nest, std::span<const Buffer> buffers);
/// The same, after split_loops.
StepPtr make_split_loops(Nest split, std::span<const Buffer> buffers);

}  // namespace quench::cpu
