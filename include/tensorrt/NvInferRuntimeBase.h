// TensorRT's basic types, on Quench. docs/tensorrt-cpp.md is the manual.
//
// These headers are C++11, and one compiled library serves all releases. So no virtual function is
// inside an #if, and those that the library has or calls never mention Dims, whose width varies.
// Functions that programs override are not noexcept, so that overriders of any release compile.
#pragma once
#pragma GCC system_header

#include <cstddef>
#include <cstdint>

#include "NvInferVersion.h"

#if !defined(QUENCH_WITHOUT_CUDA_HEADERS) && __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#else
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#endif

#define TENSORRTAPI __attribute__((visibility("default")))
#define TRT_DEPRECATED
#define TRT_DEPRECATED_API TENSORRTAPI
#define TRT_DEPRECATED_ENUM
#define TRT_NODISCARD
#define TRTNOEXCEPT

/// For a function whose body depends on the release, and whose mangled name does not. The loader
/// then leaves a plugin's library its own, even in a program that is built for another release.
#define QUENCH_LOCAL __attribute__((visibility("hidden")))

struct cublasContext;
struct cudnnContext;

namespace nvinfer1 {

using char_t = char;
using AsciiChar = char;

/// How many members an enumeration has.
template <typename Enumeration>
constexpr int32_t EnumMax() noexcept;

// clang-format off
#define QUENCH_ENUM_MAX(Enumeration, count) \
  template <> constexpr int32_t EnumMax<Enumeration>() noexcept { return count; }

enum class DataType : int32_t {
  kFLOAT, kHALF, kINT8, kINT32, kBOOL, kUINT8, kFP8, kBF16, kINT64, kINT4, kFP4, kE8M0
};
enum class TensorFormat : int32_t {
  kLINEAR, kCHW2, kHWC8, kCHW4, kCHW16, kCHW32, kDHWC8, kCDHW32, kHWC, kDLA_LINEAR, kDLA_HWC4,
  kHWC16, kDHWC, kNCHW = kLINEAR, kNC2HW2 = kCHW2, kNHWC8 = kHWC8
};
enum class TensorIOMode : int32_t { kNONE, kINPUT, kOUTPUT };
enum class TensorLocation : int32_t { kDEVICE, kHOST };
enum class AllocatorFlag : int32_t { kRESIZABLE };
enum class APILanguage : int32_t { kCPP, kPYTHON };
enum class EngineCapability : int32_t { kSTANDARD, kSAFETY, kDLA_STANDALONE, kDEFAULT = kSTANDARD };
enum class ErrorCode : int32_t {
  kSUCCESS, kUNSPECIFIED_ERROR, kINTERNAL_ERROR, kINVALID_ARGUMENT, kINVALID_CONFIG,
  kFAILED_ALLOCATION, kFAILED_INITIALIZATION, kFAILED_EXECUTION, kFAILED_COMPUTATION,
  kINVALID_STATE, kUNSUPPORTED_STATE
};
QUENCH_ENUM_MAX(DataType, 12)
QUENCH_ENUM_MAX(TensorFormat, 13)
QUENCH_ENUM_MAX(ErrorCode, 11)
// clang-format on

using PluginFormat = TensorFormat;
using TensorFormats = uint32_t;
using AllocatorFlags = uint32_t;

namespace quench_abi {

template <typename Size>
struct BasicDims {
  static constexpr int32_t MAX_DIMS = 8;
  int32_t nbDims;
  Size d[MAX_DIMS];
};
#if __cplusplus < 201703L
template <typename Size>
constexpr int32_t BasicDims<Size>::MAX_DIMS;
#endif

}  // namespace quench_abi

using Dims32 = quench_abi::BasicDims<int32_t>;
using Dims64 = quench_abi::BasicDims<int64_t>;

namespace quench_abi {

#if NV_TENSORRT_MAJOR < 10
using Size = int32_t;
#else
using Size = int64_t;
#endif

template <typename To, typename From>
BasicDims<To> convert(BasicDims<From> const& dims) noexcept {
  BasicDims<To> result = {dims.nbDims, {}};
  for (int32_t i = 0; i < dims.nbDims && i < Dims64::MAX_DIMS; ++i) {
    result.d[i] = static_cast<To>(dims.d[i]);
  }
  return result;
}

// Between this release's Dims and the library's.
inline Dims64 wide(BasicDims<Size> const& dims) noexcept { return convert<int64_t>(dims); }
QUENCH_LOCAL inline BasicDims<Size> own(Dims64 const& dims) noexcept { return convert<Size>(dims); }

/// What the library makes, and the program deletes in either way.
class Owned {
 public:
  Owned() = default;
  Owned(Owned const&) = delete;
  Owned& operator=(Owned const&) = delete;
  virtual ~Owned() = default;
  void destroy() noexcept { delete this; }
};

}  // namespace quench_abi

using Dims = quench_abi::BasicDims<quench_abi::Size>;

class Dims2 : public Dims {
 public:
  QUENCH_LOCAL Dims2() : Dims2(0, 0) {}
  Dims2(quench_abi::Size d0, quench_abi::Size d1) : Dims{2, {d0, d1}} {}
};

class DimsHW : public Dims2 {
 public:
  QUENCH_LOCAL DimsHW() = default;
  DimsHW(quench_abi::Size height, quench_abi::Size width) : Dims2(height, width) {}
  QUENCH_LOCAL quench_abi::Size& h() { return d[0]; }
  QUENCH_LOCAL quench_abi::Size& w() { return d[1]; }
  QUENCH_LOCAL quench_abi::Size h() const { return d[0]; }
  QUENCH_LOCAL quench_abi::Size w() const { return d[1]; }
};

class Dims3 : public Dims {
 public:
  QUENCH_LOCAL Dims3() : Dims3(0, 0, 0) {}
  Dims3(quench_abi::Size d0, quench_abi::Size d1, quench_abi::Size d2) : Dims{3, {d0, d1, d2}} {}
};

class Dims4 : public Dims {
 public:
  QUENCH_LOCAL Dims4() : Dims4(0, 0, 0, 0) {}
  Dims4(quench_abi::Size d0, quench_abi::Size d1, quench_abi::Size d2, quench_abi::Size d3)
      : Dims{4, {d0, d1, d2, d3}} {}
};

// Programs for later releases often define these two themselves.
#if NV_TENSORRT_MAJOR < 10
class DimsCHW : public Dims3 {
 public:
  using Dims3::Dims3;
  int32_t& c() { return d[0]; }
  int32_t& h() { return d[1]; }
  int32_t& w() { return d[2]; }
  int32_t c() const { return d[0]; }
  int32_t h() const { return d[1]; }
  int32_t w() const { return d[2]; }
};

class DimsNCHW : public Dims4 {
 public:
  using Dims4::Dims4;
  int32_t& n() { return d[0]; }
  int32_t& c() { return d[1]; }
  int32_t& h() { return d[2]; }
  int32_t& w() { return d[3]; }
  int32_t n() const { return d[0]; }
  int32_t c() const { return d[1]; }
  int32_t h() const { return d[2]; }
  int32_t w() const { return d[3]; }
};
#endif

/// Borrowed until the build returns.
class Weights {
 public:
  DataType type;
  void const* values;
  int64_t count;
};

class InterfaceInfo {
 public:
  char const* kind;
  int32_t major;
  int32_t minor;
};

class IVersionedInterface {
 public:
  virtual ~IVersionedInterface() = default;
  virtual APILanguage getAPILanguage() const { return APILanguage::kCPP; }
  virtual InterfaceInfo getInterfaceInfo() const = 0;
};

/// Any thread may call it.
class ILogger {
 public:
  enum class Severity : int32_t { kINTERNAL_ERROR, kERROR, kWARNING, kINFO, kVERBOSE };
  virtual ~ILogger() = default;
  virtual void log(Severity severity, char const* message) = 0;
};
QUENCH_ENUM_MAX(ILogger::Severity, 5)

class ILoggerFinder {
 public:
  virtual ~ILoggerFinder() = default;
  virtual ILogger* findLogger() = 0;
};

/// Takes an object's errors, in place of its logger.
class IErrorRecorder : public IVersionedInterface {
 public:
  using ErrorDesc = char const*;
  using RefCount = int32_t;
  static constexpr size_t kMAX_DESC_LENGTH = 127;

  InterfaceInfo getInterfaceInfo() const override { return {"IErrorRecorder", 1, 0}; }
  virtual int32_t getNbErrors() const = 0;
  virtual ErrorCode getErrorCode(int32_t index) const = 0;
  virtual ErrorDesc getErrorDesc(int32_t index) const = 0;
  virtual bool hasOverflowed() const = 0;
  virtual void clear() = 0;
  virtual bool reportError(ErrorCode code, ErrorDesc description) = 0;
  virtual RefCount incRefCount() = 0;
  virtual RefCount decRefCount() = 0;
};

/// Any thread may call it. It must outlast the engines and contexts that use it.
class IGpuAllocator : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"IGpuAllocator", 1, 0}; }
  virtual void* allocate(uint64_t size, uint64_t alignment, AllocatorFlags flags) = 0;
  virtual void* reallocate(void*, uint64_t, uint64_t) { return nullptr; }
  virtual void free(void*) {}
  virtual bool deallocate(void* memory) { return free(memory), true; }
  virtual void* allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags,
                              cudaStream_t) {
    return allocate(size, alignment, flags);
  }
  virtual bool deallocateAsync(void* memory, cudaStream_t) { return deallocate(memory); }
};

class IGpuAsyncAllocator : public IGpuAllocator {
 public:
  void* allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags,
                      cudaStream_t stream) override = 0;
  bool deallocateAsync(void* memory, cudaStream_t stream) override = 0;
  void* allocate(uint64_t size, uint64_t alignment, AllocatorFlags flags) override {
    return allocateAsync(size, alignment, flags, nullptr);
  }
  bool deallocate(void* memory) override { return deallocateAsync(memory, nullptr); }
};

class IBuilder;
class ICudaEngine;
class INetworkDefinition;
class IPluginRegistry;
class IRefitter;
class IRuntime;

}  // namespace nvinfer1

namespace nvonnxparser {
class IParser;
class IParserRefitter;
}  // namespace nvonnxparser

namespace nvinfer1 {
namespace quench_abi {

class Library {
 public:
  virtual IBuilder* createBuilder(ILogger* logger, int32_t release) noexcept = 0;
  virtual IRuntime* createRuntime(ILogger* logger) noexcept = 0;
  virtual nvonnxparser::IParser* createParser(INetworkDefinition* network,
                                              ILogger* logger) noexcept = 0;
  virtual IPluginRegistry* pluginRegistry() noexcept = 0;
  virtual ILogger* logger() noexcept = 0;
  virtual IRefitter* createRefitter(ICudaEngine* engine, ILogger* logger) noexcept = 0;
  virtual nvonnxparser::IParserRefitter* createParserRefitter(IRefitter* refitter,
                                                              ILogger* logger) noexcept = 0;

 protected:
  ~Library() = default;
};

}  // namespace quench_abi
}  // namespace nvinfer1

/// All that libnvinfer exports.
extern "C" TENSORRTAPI nvinfer1::quench_abi::Library* quench_nvinfer() noexcept;

// Static, since the parts of one process may be built for different releases.
static inline int32_t getInferLibVersion() noexcept { return NV_TENSORRT_VERSION; }
static inline int32_t getInferLibMajorVersion() noexcept { return NV_TENSORRT_MAJOR; }
static inline int32_t getInferLibMinorVersion() noexcept { return NV_TENSORRT_MINOR; }
static inline int32_t getInferLibPatchVersion() noexcept { return NV_TENSORRT_PATCH; }
static inline int32_t getInferLibBuildVersion() noexcept { return NV_TENSORRT_BUILD; }
