#pragma once

#include "cpu/tiles/tile_program.h"

namespace quench::cpu {

/// Turns the ops that have a `link` into chains (see simd/chains.h), where they vary along every
/// axis. A chain or a store takes over the links of an operand that nothing else reads, which
/// leaves that operand dead.
void form_chains(TileProgram& program);

}  // namespace quench::cpu
