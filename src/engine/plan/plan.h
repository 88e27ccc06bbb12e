#pragma once

#include <filesystem>

#include "engine/settings/settings.h"
#include "onnx/model.h"
#include "runtime/cache.h"
#include "runtime/container.h"

namespace quench {

/// A model, and what was learned about running it. The file format is in docs/plans.md.
struct Plan {
  onnx::Model model;
  Settings settings;
  Cache::Entries learned;
};

Container pack_plan(const Plan& plan);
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
