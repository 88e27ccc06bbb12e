#pragma once

#include <cstdint>

namespace quench::cuda {

enum class MemoryKind : std::uint8_t {
  host,    ///< Unknown to the driver, so kernels cannot read it.
  shared,  ///< Pinned or managed.
  device,  ///< The host cannot read it.
};

/// Needs a driver, but no current context.
MemoryKind memory_kind(const void* pointer);

}  // namespace quench::cuda
