// The standard plugins, which are always in the registry.
#pragma once
#pragma GCC system_header

#include "NvInfer.h"
#include "NvInferPluginUtils.h"

extern "C" inline bool initLibNvInferPlugins(void* /*logger*/, char const* /*libNamespace*/) {
  return getPluginRegistry() != nullptr;
}
