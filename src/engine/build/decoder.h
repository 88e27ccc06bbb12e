#pragma once

#include <vector>

#include "engine/settings/settings.h"

namespace quench {

/// A decoder runs in two phases that want different kernels: a prefill of many tokens, often on an
/// empty cache, and steps of one token on a long one. No single guess at its open axes serves both.
///
/// Gives what to compile for such a model: a profile for the steps in the place of each of the
/// settings' own (or of the default), and after them all those for the prefills. Empty for any
/// other model, and for a decoder without state whose profiles leave nothing open.
///
/// Throws Error if an output of the state does not suit its input.
std::vector<Profile> decoder_profiles(const onnx::Model& model, const Settings& settings);

}  // namespace quench
