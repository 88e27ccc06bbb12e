#pragma once

// What the builder's matrix products and convolutions share.

#include "base/dtype.h"
#include "base/error.h"
#include "ir/graph.h"

namespace quench::ir {

inline bool has_product_kernels(DType dtype) { return dtype == DType::f32 || is_half(dtype); }

inline Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

inline void check_types(Value a, Value b) {
  if (a->dtype != b->dtype) {
    fail("cannot multiply {} by {}: the types must agree", dtype_name(a->dtype),
         dtype_name(b->dtype));
  }
}

}  // namespace quench::ir
