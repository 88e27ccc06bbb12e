#pragma once

#include <string>
#include <string_view>

#include "base/bytes.h"
#include "base/hash.h"
#include "cuda/codegen/kernel.h"

/// Compiling generated kernels. This needs NVRTC, but no GPU and no driver.
namespace quench::cuda {

bool nvrtc_available();
/// Throws Error if it is not available.
std::string nvrtc_path();

/// What QUENCH_KERNEL stands for in this source: "quench_" and part of its hash.
std::string kernel_name(std::string_view source);

/// Covers all that the machine code depends on: source, headers, options and NVRTC's version.
Digest kernel_key(std::string_view source, const Gpu& gpu);

/// A CUBIN. The language is C++20, functions are device functions unless marked, and only the
/// embedded headers can be included. Throws Error with the compiler's messages. Thread-safe.
/// With `ptx`, it also gives what the CUBIN was assembled from.
Bytes compile_kernel(const std::string& source, const Gpu& gpu, std::string* ptx = nullptr);

}  // namespace quench::cuda
