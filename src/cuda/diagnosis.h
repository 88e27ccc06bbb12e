#pragma once

#include <optional>
#include <string>
#include <vector>

namespace quench::cuda {

/// One line of `quench doctor`.
struct Finding {
  std::string subject;  ///< "Driver", "GPU", "NVRTC", "cuBLASLt" or "cuDNN"
  std::string text;     ///< What was found, or what is wrong and how to mend it.
  bool works = true;
  bool is_required = true;
};

/// What there is for the GPU that `open_device` would take. It ends at the first thing that is
/// required and does not work.
std::vector<Finding> diagnose(std::optional<int> ordinal);

}  // namespace quench::cuda
