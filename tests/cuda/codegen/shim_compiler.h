#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"

namespace quench::testing {

/// A program that runs jobs (see shim/launch.h) with these kernels. Cached by content.
std::filesystem::path compile_for_shim(const std::vector<std::string>& kernels);

/// The program's response. Throws Error with its report if it finds a fault.
Bytes run_shim_job(const std::filesystem::path& program, std::string_view job);

}  // namespace quench::testing
