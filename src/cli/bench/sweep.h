#pragma once

#include <quench/quench.h>

#include <vector>

/// The shapes that `quench bench` measures at.
namespace quench::cli {

/// Each profile's `opt`.
std::vector<Shapes> typical_shapes(const std::vector<Profile>& profiles);
/// The same, but an axis that was given no range has the size that the engine was tuned at.
std::vector<Shapes> typical_shapes(const Engine& engine, const std::vector<Profile>& profiles);

/// Each point at each batch size, which goes to every first axis that is dynamic in `declared`.
/// An input that a point leaves out has its declared shape, so its other axes must be fixed.
std::vector<Shapes> at_batch_sizes(const std::vector<Shapes>& points, const Shapes& declared,
                                   const std::vector<int64_t>& batches);

}  // namespace quench::cli
