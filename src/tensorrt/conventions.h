#pragma once

#include <quench/quench.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/log.h"

/// TensorRT's behaviour, over Quench's public API. The Python package `tensorrt` and `trtexec` are
/// front ends to it. Failures throw Error, which a front end turns into a log line and a false or
/// null result. Enumerations have the values of release 10.
namespace quench::tensorrt {

// Releases

enum class Release : std::uint8_t { v8 = 8, v10 = 10, v11 = 11 };

/// The one whose ways QUENCH_TENSORRT_API asks for.
Release default_release();
/// The release that scripts are told they run on.
std::string_view version();
/// Tells users that this is not NVIDIA's library.
std::string introduction();

/// Throws Error if the device "auto" would take the CPU because the GPU is out of order.
void refuse_unusable_gpu();
/// Whether the GPU is from Ampere on. True on the CPU too, where the flag is harmless.
bool platform_has_tf32() noexcept;

/// For a front end whose callers pass device pointers, and so must be warned if there is no GPU.
LoadOptions library_options(Log::Sink logger);

// Element types

/// The type that an input or output of this type has in TensorRT.
DType binding_type(DType dtype, Release release = default_release());
bool can_be_bound(DType dtype);

// By the values of TensorRT's DataType.
DType from_data_type(int value);
int to_data_type(DType dtype);
std::string data_type_name(DType dtype);  ///< "DataType.HALF"

// Shapes

bool is_dynamic(const Dims& shape);
/// Whether all three have one rank, with `min <= shape <= max` on each axis.
bool is_within(const Dims& shape, const Dims& min, const Dims& max);
/// Stretches `min` and `max` to take in the other range, on the axes that both have.
void widen(ShapeRange& range, const ShapeRange& other);
/// Row-major, in elements. Absent for a dynamic shape.
std::optional<Dims> strides_of(const Dims& shape);

// For messages

std::string tuple_text(const Dims& shape);                     ///< "(1, 3)"
std::string list_text(const std::vector<std::string>& names);  ///< "['x', 'y']"

/// A flag's bit in a mask.
template <typename Flag>
constexpr uint64_t bit(Flag flag) {
  return uint64_t{1} << static_cast<unsigned>(flag);
}

}  // namespace quench::tensorrt
