#pragma once

// The library's view of the public headers: release 10's, which need no CUDA.
#define QUENCH_WITHOUT_CUDA_HEADERS
#include <NvInferRuntimePlugin.h>
#include <quench/types.h>

#include <algorithm>
#include <string>

#include "base/error.h"
#include "tensorrt/conventions.h"

namespace quench::tensorrt {

namespace nv = nvinfer1;

inline nv::Dims64 to_nv(const Dims& shape) {
  if (shape.size() > nv::Dims64::MAX_DIMS) fail("the shape {} has over 8 axes", tuple_text(shape));
  nv::Dims64 dims = {static_cast<int32_t>(shape.size()), {}};
  std::ranges::copy(shape, dims.d);
  return dims;
}

inline Dims from_nv(const nv::Dims64& dims) {
  if (dims.nbDims < 0 || dims.nbDims > nv::Dims64::MAX_DIMS) {
    fail("nbDims is {}, but must be from 0 to 8", dims.nbDims);
  }
  return {dims.d, dims.d + dims.nbDims};
}

inline nv::DataType to_nv(DType dtype) { return static_cast<nv::DataType>(to_data_type(dtype)); }
inline DType from_nv(nv::DataType type) { return from_data_type(static_cast<int>(type)); }

inline std::string text_or_empty(const char* text) { return text != nullptr ? text : ""; }

}  // namespace quench::tensorrt
