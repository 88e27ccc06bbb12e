#pragma once

#include <string>
#include <string_view>

#include "ir/scalar_op.h"

/// How types and numbers are written in kernels. See prelude.cuh.
namespace quench::cuda {

/// The type in memory: float, f16, bf16, int, ...
std::string_view storage_type(DType dtype);
/// The type in registers, which is float for the half types.
std::string_view value_type(DType dtype);
/// Exact, and of the value type.
std::string literal(Scalar number, DType dtype);
/// "scalar::Sum", ...
std::string_view combiner_type(ReduceOp op);

}  // namespace quench::cuda
