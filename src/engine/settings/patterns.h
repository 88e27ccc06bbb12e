#pragma once

#include <quench/quench.h>

#include <map>
#include <vector>

#include "onnx/model.h"

/// From the patterns and axis names in a caller's options to the model's inputs and outputs.
namespace quench {

/// The greatest size of an axis that has been given no range.
inline constexpr int64_t open_end = INT32_MAX;

/// The same profiles, by inputs' names alone. Throws Error for a key that stands for nothing.
std::vector<Profile> resolve_profiles(const onnx::Graph& graph, const std::vector<Profile>& given);

/// The profile with a range for every input whose rank is known. Each open axis has the `typical`
/// size, or else that of an axis of its name that is not open.
Profile with_open_inputs(const onnx::Graph& graph, Profile profile, int64_t typical);

/// The same pairs, without patterns. Throws Error unless each has an output and an input of its
/// own.
StateNames resolve_state(const onnx::Graph& graph, const StateNames& given);

/// The position of each input, by that of its output. Leaves out those that the graph lacks.
std::map<size_t, size_t> state_positions(const onnx::Graph& graph, const StateNames& state);

}  // namespace quench
