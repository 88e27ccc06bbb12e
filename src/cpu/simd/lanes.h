#pragma once

#include "cpu/simd/simd.h"

/// Kernels on arrays of lanes. A value of any type is computed in lanes of one of four: f32 (also
/// the halves), f64, i64 (every integer, extended) and bool.
namespace quench::cpu {

DType lane_type(DType dtype);

/// An operation from lanes of lane_type(from) to those of lane_type(to). The result of a type
/// narrower than its lanes is yet to be rounded or wrapped, which packing does.
MapKernel find_map(ScalarOp op, DType from, DType to);
FoldKernel find_fold(ReduceOp op, DType dtype);

/// Between elements as they are stored and their lanes. Null if the two are the same.
MapKernel find_unpack(DType stored);
MapKernel find_pack(DType stored);

/// The floor_div and mod of index expressions, on i64 lanes.
void map_floor_div(const MapCall& call);
void map_mod(const MapCall& call);

}  // namespace quench::cpu
