#pragma once

#include <quench/quench.h>

#include <string>
#include <vector>

namespace quench::cli {

/// A small model that one family of kernels runs.
struct KernelTrial {
  std::string family;
  Precision precision;
  Model model;
  Feeds feeds;
  /// If not empty, how the names of a library's tactics start. One of those is forced.
  std::string library;
};

std::vector<KernelTrial> kernel_trials();

}  // namespace quench::cli
