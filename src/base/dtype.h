#pragma once

#include <quench/types.h>

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace quench {

std::string_view dtype_name(DType dtype);  ///< "f32", "i64", "bool", ...
int bit_width(DType dtype);
size_t byte_size(DType dtype, int64_t elements = 1);
bool is_float(DType dtype);
bool is_integer(DType dtype);  ///< Not true of bool.
bool is_signed(DType dtype);
inline bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }

/// Whether kernels handle the type. The importer spells the 4-bit types and 8-bit floats as bytes.
bool is_native(DType dtype);

// Conversions round to nearest even.
float half_to_float(uint16_t bits);
uint16_t float_to_half(float value);
float bfloat_to_float(uint16_t bits);
uint16_t float_to_bfloat(float value);

}  // namespace quench
