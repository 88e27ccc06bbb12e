#include "cli/bench/sweep.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "engine/settings/patterns.h"

namespace quench::cli {
namespace {

bool has_batch_axis(const Dims& declared) { return !declared.empty() && declared.front() < 0; }

Shapes at_batch_size(Shapes point, const Shapes& declared, int64_t batch) {
  if (batch < 1) fail("--batch {} is not a batch size. Write it as --batch 1,8,32", batch);
  for (const auto& [name, shape] : declared) {
    if (!has_batch_axis(shape)) continue;
    Dims& dims = point.try_emplace(name, shape).first->second;
    if (!dims.empty()) dims.front() = batch;
    if (std::ranges::count(dims, -1) > 0) {
      fail("input \"{}\" has dynamic axes besides the first. Give their sizes with --shape", name);
    }
  }
  return point;
}

}  // namespace

std::vector<Shapes> typical_shapes(const std::vector<Profile>& profiles) {
  std::vector<Shapes> points;
  for (const Profile& profile : profiles) {
    Shapes& point = points.emplace_back();
    for (const auto& [name, range] : profile) point[name] = range.opt;
  }
  return points;
}

std::vector<Shapes> typical_shapes(const Engine& engine, const std::vector<Profile>& profiles) {
  const std::vector<TensorInfo>& inputs = engine.inputs();
  const std::vector<Dims> tuned = engine.complete_shapes();
  std::vector<Shapes> points = typical_shapes(profiles);
  for (size_t i = 0; i < profiles.size(); ++i) {
    for (size_t input = 0; input < inputs.size(); ++input) {
      const auto range = profiles[i].find(inputs[input].name);
      if (range == profiles[i].end() || range->second.max.size() != tuned[input].size()) continue;
      for (size_t axis = 0; axis < tuned[input].size(); ++axis) {
        if (range->second.max[axis] == open_end) points[i][range->first][axis] = tuned[input][axis];
      }
    }
  }
  return points;
}

std::vector<Shapes> at_batch_sizes(const std::vector<Shapes>& points, const Shapes& declared,
                                   const std::vector<int64_t>& batches) {
  if (std::ranges::none_of(declared, has_batch_axis, &Shapes::value_type::second)) {
    fail("--batch needs an input whose first axis is dynamic. Export the model with one");
  }
  std::vector<Shapes> swept;
  for (const Shapes& point : points) {
    for (const int64_t batch : batches) {
      Shapes sized = at_batch_size(point, declared, batch);
      if (std::ranges::find(swept, sized) == swept.end()) swept.push_back(std::move(sized));
    }
  }
  return swept;
}

}  // namespace quench::cli
