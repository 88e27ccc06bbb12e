// Programs name this namespace, for plugins of their own.
#pragma once

#include "NvInferRuntime.h"

namespace nvinfer1 {
namespace plugin {}
}  // namespace nvinfer1
