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

/// Whether graphs have the type. The importer spells the 4-bit types and 8-bit floats as bytes.
bool is_native(DType dtype);

// Conversions round to nearest even.
float half_to_float(uint16_t bits);
uint16_t float_to_half(float value);
/// Neither array need be aligned.
void floats_to_halves(const std::byte* floats, std::byte* halves, int64_t count);
float bfloat_to_float(uint16_t bits);
uint16_t float_to_bfloat(float value);

// FP8, as f8e4m3fn. It has no infinity, so what is too large saturates.
inline constexpr float largest_e4m3 = 448;
float e4m3_to_float(uint8_t bits);
uint8_t float_to_e4m3(float value);
inline float round_to_e4m3(float value) { return e4m3_to_float(float_to_e4m3(value)); }

}  // namespace quench
