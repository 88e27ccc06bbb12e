#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "null_driver.h"

namespace null_driver {
namespace {

using Clock = std::chrono::steady_clock;

thread_local std::vector<CUcontext> entered;

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoi(text);
}

Clock::time_point& time_of(CUevent event) { return *reinterpret_cast<Clock::time_point*>(event); }

}  // namespace

int version() { return setting("NULL_DRIVER_VERSION", 13000); }
int architecture() { return setting("NULL_DRIVER_ARCHITECTURE", 90); }

int shared_bytes() {
  const int gpu = architecture();
  if (gpu >= 90 && gpu < 120) return 227 << 10;
  return (gpu == 80 || gpu == 87 ? 163 : gpu > 80 ? 99 : 64) << 10;
}

size_t memory_bytes() { return static_cast<size_t>(setting("NULL_DRIVER_MEMORY", 8192)) << 20; }

CUresult refuse(const char* rule) {
  std::fprintf(stderr, "null driver: %s\n", rule);
  return CUDA_ERROR_INVALID_VALUE;
}

}  // namespace null_driver

using namespace null_driver;

CUresult cuInit(unsigned /*flags*/) {
  return static_cast<CUresult>(setting("NULL_DRIVER_INIT", 0));
}

CUresult cuDriverGetVersion(int* driverVersion) {
  *driverVersion = version();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult /*error*/, const char** /*pStr*/) { return CUDA_ERROR_UNKNOWN; }
CUresult cuGetErrorString(CUresult /*error*/, const char** /*pStr*/) { return CUDA_ERROR_UNKNOWN; }

CUresult cuDeviceGetCount(int* count) {
  *count = 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice /*dev*/) {
  const char* given = std::getenv("NULL_DRIVER_NAME");
  std::snprintf(name, len, "%s", given != nullptr ? given : "Null GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*dev*/) {
  *bytes = memory_bytes();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice /*dev*/) {
  const std::pair<CUdevice_attribute, int> answers[] = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, architecture() / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, architecture() % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, shared_bytes()},
      {CU_DEVICE_ATTRIBUTE_INTEGRATED, setting("NULL_DRIVER_INTEGRATED", 0)},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 4 << 20},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2619000},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1}};
  for (const auto& [attribute, answer] : answers) {
    *pi = answer;
    if (attribute == attrib) return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice /*dev*/) {
  static int primary = 0;
  *pctx = reinterpret_cast<CUcontext>(&primary);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  *pctx = entered.empty() ? nullptr : entered.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = 0;
  return entered.empty() ? refuse("no context is current") : CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  entered.push_back(ctx);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  if (entered.empty()) return refuse("no context is current");
  *pctx = entered.back();
  entered.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* phEvent, unsigned /*Flags*/) {
  *phEvent = reinterpret_cast<CUevent>(new Clock::time_point);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
  delete &time_of(hEvent);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream /*hStream*/) {
  time_of(hEvent) = Clock::now();
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent /*hEvent*/) { return CUDA_SUCCESS; }

CUresult elapsed_time(float*, CUevent, CUevent) EXPORTED_AS(cuEventElapsedTime);
CUresult elapsed_time(float* milliseconds, CUevent start, CUevent end) {
  *milliseconds = std::chrono::duration<float, std::milli>(time_of(end) - time_of(start)).count();
  return CUDA_SUCCESS;
}
