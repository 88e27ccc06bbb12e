// Reads ONNX into a network.
#pragma once
#pragma GCC system_header

#include <string>
#include <utility>
#include <vector>

#include "NvInfer.h"

#define NV_ONNX_PARSER_MAJOR 0
#define NV_ONNX_PARSER_MINOR 1
#define NV_ONNX_PARSER_PATCH 0

namespace nvonnxparser {

// clang-format off
enum class ErrorCode : int32_t {
  kSUCCESS, kINTERNAL_ERROR, kMEM_ALLOC_FAILED, kMODEL_DESERIALIZE_FAILED, kINVALID_VALUE,
  kINVALID_GRAPH, kINVALID_NODE, kUNSUPPORTED_GRAPH, kUNSUPPORTED_NODE, kREFIT_FAILED = 14
};
// clang-format on
enum class OnnxParserFlag : int32_t { kNATIVE_INSTANCENORM };
using OnnxParserFlags = uint32_t;

class IParserError {
 public:
  virtual ErrorCode code() const noexcept = 0;
  virtual char const* desc() const noexcept = 0;
  /// Its position in the graph, or -1 if the fault is no one node's.
  virtual int32_t node() const noexcept = 0;
  virtual char const* nodeName() const noexcept = 0;
  virtual char const* nodeOperator() const noexcept = 0;
  char const* file() const noexcept { return "quench"; }
  int32_t line() const noexcept { return 0; }
  char const* func() const noexcept { return "parse"; }

 protected:
  ~IParserError() = default;
};

class IParser : public nvinfer1::quench_abi::Owned {
 public:
  /// External weights are looked for beside `path`, or else in the working directory.
  virtual bool parse(void const* model, size_t size, char const* path = nullptr) noexcept = 0;
  virtual bool parseFromFile(char const* path, int32_t verbosity) noexcept = 0;
  // The same in steps, between which weights can be replaced.
  virtual bool loadModelProto(void const* model, size_t size,
                              char const* path = nullptr) noexcept = 0;
  virtual bool loadInitializer(char const* name, void const* data, size_t size) noexcept = 0;
  virtual bool parseModelProto() noexcept = 0;

  virtual int32_t getNbErrors() const noexcept = 0;
  virtual IParserError const* getError(int32_t index) const noexcept = 0;
  virtual void clearErrors() noexcept = 0;

  virtual bool supportsOperator(char const* name) const noexcept = 0;
  bool supportsModelV2(void const* model, size_t size, char const* path = nullptr) noexcept {
    return parse(model, size, path);
  }
  virtual int64_t getNbSubgraphs() noexcept = 0;
  virtual bool isSubgraphSupported(int64_t index) noexcept = 0;
  virtual int64_t* getSubgraphNodes(int64_t index, int64_t& count) noexcept = 0;
  virtual nvinfer1::ITensor const* getLayerOutputTensor(char const* node,
                                                        int64_t index) noexcept = 0;

  QUENCH_INERT_OPTION(Flags, OnnxParserFlags, 1)
  void setFlag(OnnxParserFlag flag) noexcept { mFlags |= 1U << static_cast<uint32_t>(flag); }
  void clearFlag(OnnxParserFlag flag) noexcept { mFlags &= ~(1U << static_cast<uint32_t>(flag)); }
  bool getFlag(OnnxParserFlag flag) const noexcept {
    return (mFlags >> static_cast<uint32_t>(flag) & 1U) != 0;
  }
};

inline IParser* createParser(nvinfer1::INetworkDefinition& network,
                             nvinfer1::ILogger& logger) noexcept {
  return quench_nvinfer()->createParser(&network, &logger);
}

/// Refits at once, so that IRefitter::refitCudaEngine has nothing left to do.
class IParserRefitter : public nvinfer1::quench_abi::Owned {
 public:
  virtual bool refitFromBytes(void const* model, size_t size,
                              char const* path = nullptr) noexcept = 0;
  virtual bool refitFromFile(char const* path) noexcept = 0;

  virtual int32_t getNbErrors() const noexcept = 0;
  virtual IParserError const* getError(int32_t index) const noexcept = 0;
  virtual void clearErrors() noexcept = 0;
};

inline IParserRefitter* createParserRefitter(nvinfer1::IRefitter& refitter,
                                             nvinfer1::ILogger& logger) noexcept {
  return quench_nvinfer()->createParserRefitter(&refitter, &logger);
}

}  // namespace nvonnxparser
