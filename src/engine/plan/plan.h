#pragma once

#include <filesystem>
#include <set>

#include "engine/settings/settings.h"
#include "onnx/model.h"
#include "runtime/cache.h"
#include "runtime/container.h"

namespace quench {

/// By their keys. See optimised_graph.h.
using OptimisedGraphs = std::map<Digest, Bytes>;

/// A model, and what was learned about running it. The file format is in docs/plans.md.
struct Plan {
  onnx::Model model;
  Settings settings;
  Cache::Entries learned;
  /// The positions of the initializers that the file leaves out. The model has stand-ins for them.
  std::set<size_t> missing_weights;
  /// Right only for this model and these settings, and to be trusted as machine code is.
  OptimisedGraphs graphs;
  /// Of one that was unpacked: whether every tensor lies in the file as it is.
  bool is_all_in_file = true;
};

inline bool can_be_stripped(DType dtype) { return dtype == DType::f32 || is_half(dtype); }

Container pack_plan(Plan plan);
/// The weights point into `file`, or into a copy if it has Ultralytics' header.
Plan unpack_plan(const Bytes& file);
bool starts_as_plan(const std::filesystem::path& path);

/// A timing cache holds tactics alone, and so no machine code.
Cache::Entries tactics_among(Cache::Entries entries);
/// Also true of one that is cut short, or empty.
bool starts_as_timing_cache(const Bytes& file);
Container pack_timing_cache(const Cache::Entries& entries);
Cache::Entries unpack_timing_cache(const Bytes& file);

}  // namespace quench
