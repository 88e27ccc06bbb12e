#pragma once

#include <vector>

#include "cpu/tiles/tile_program.h"

namespace quench::cpu {

/// An enlarged image blends lines of its source that are each enlarged themselves. Doing that takes
/// a gather for every lane, and comes out the same for all the results that use a line. So it is
/// done once, into a table.
///
/// Gives the nests that fill such tables, and changes `nest` to read them. They are dense f32
/// buffers of those nests' shapes, numbered from `first_buffer`. The loops must have been split.
std::vector<Nest> tabulate_lines(Nest& nest, int first_buffer);

}  // namespace quench::cpu
