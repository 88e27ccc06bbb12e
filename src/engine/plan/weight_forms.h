#pragma once

#include <optional>

#include "engine/plan/plan.h"

/// Weights that a plan stores in half, or leaves out.
namespace quench {

/// Edits the model's initializers to what the file holds, and gives the section that undoes that.
/// Gives nothing if they stay as they are.
std::optional<Bytes> pack_weight_forms(Plan& plan);

/// Widens the weights again. Those that were left out get stand-ins, of ordinary size and not all
/// equal, so that they compile to the programs that real weights mostly do.
void unpack_weight_forms(const Bytes& section, Plan& plan);

}  // namespace quench
