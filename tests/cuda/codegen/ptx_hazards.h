#pragma once

#include <string>
#include <string_view>
#include <vector>

/// Patterns in PTX that NVIDIA's assembler is known to get wrong. The shim runs a kernel's source,
/// so it cannot see these.
namespace quench::testing {

/// The registers that are set to `base + constant` before a loop which reads them and changes
/// `base`. See opaque() in src/cuda/kernels/hardware.cuh.
std::vector<std::string> offsets_from_moving_bases(std::string_view ptx);

}  // namespace quench::testing
