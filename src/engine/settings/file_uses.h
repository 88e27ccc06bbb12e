#pragma once

#include <quench/quench.h>

#include <filesystem>
#include <span>

#include "base/file_uses.h"

/// The files that building an engine reads and writes.
namespace quench {

/// Its own file and its external data.
void add_model(FileUses& files, const Model& model);
void add_samples(FileUses& files, std::span<const Sample> samples);
/// The files already in the folder that a dump could replace.
void add_dump(FileUses& files, const std::filesystem::path& folder);

}  // namespace quench
