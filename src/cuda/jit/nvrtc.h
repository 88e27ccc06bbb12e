#pragma once

#include <string>
#include <string_view>

#include "base/bytes.h"
#include "base/hash.h"
#include "cuda/codegen/kernel.h"

/// Compiling generated kernels. This needs NVRTC, but no GPU and no driver.
namespace quench::cuda {

bool nvrtc_available();

/// Which NVRTC compiles for a GPU, and into what.
struct Toolchain {
  std::string path;
  int version = 0;  ///< As 12080.
  /// The GPU's own or, if this NVRTC does not know that, the nearest older one.
  int architecture = 0;
  bool gives_ptx = false;  ///< If so, the driver does the rest whenever a kernel is loaded.
};

/// Throws Error, with the remedy, if no NVRTC will do.
const Toolchain& toolchain_for(const Gpu& gpu);
/// The command that installs the newest NVRTC that the driver can use.
std::string nvrtc_upgrade_command();

/// What QUENCH_KERNEL stands for in this source: "quench_" and part of its hash.
std::string kernel_name(std::string_view source);

/// Covers all that the machine code depends on: source, headers, options and NVRTC's version.
Digest kernel_key(std::string_view source, const Gpu& gpu);

/// A CUBIN, or PTX if the toolchain gives that. The language is C++20, functions are device
/// functions unless marked, and only the embedded headers can be included. Throws Error with the
/// compiler's messages. Thread-safe.
/// With `ptx`, it also gives what the CUBIN was assembled from.
Bytes compile_kernel(const std::string& source, const Gpu& gpu, std::string* ptx = nullptr);

}  // namespace quench::cuda
