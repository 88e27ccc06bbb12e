#pragma once

#include <quench/quench.h>

#include <string>
#include <string_view>
#include <vector>

/// TensorRT's conventions, for `trtexec` and the Python package `tensorrt`.
namespace quench::tensorrt {

/// Whether QUENCH_TENSORRT_API asks for the ways of release 8 rather than 10.
bool acts_as_8();
/// The release that scripts are told they run on.
std::string_view version();
/// Tells users that this is not NVIDIA's library.
std::string introduction();

/// The type that an input or output of this type has in TensorRT.
DType binding_type(DType dtype);

/// In a model's metadata: the name of the ProfilingVerbosity that it was built with.
inline constexpr const char* verbosity_key = "tensorrt.profiling_verbosity";
bool was_built_detailed(const Engine& engine);

/// For each step, a name made of its nodes' that no other step has.
std::vector<std::string> layer_names(const std::vector<Step>& steps);

/// The `opt` shapes of a profile, or the tuned ones if the engine has no profiles.
std::vector<Dims> typical_shapes(const Engine& engine, size_t profile);

}  // namespace quench::tensorrt
