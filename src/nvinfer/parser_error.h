#pragma once

#include "nvinfer/objects.h"
#include "tensorrt/parser.h"

namespace quench::nvinfer {

class ParserErrorHandle final : public nvonnxparser::IParserError {
 public:
  explicit ParserErrorHandle(tensorrt::ParserError error) : error_(std::move(error)) {}

  nvonnxparser::ErrorCode code() const noexcept override {
    return static_cast<nvonnxparser::ErrorCode>(error_.code);
  }
  const char* desc() const noexcept override { return error_.description.c_str(); }
  int32_t node() const noexcept override { return error_.node; }
  const char* nodeName() const noexcept override { return error_.node_name.c_str(); }
  const char* nodeOperator() const noexcept override { return error_.node_operator.c_str(); }

 private:
  tensorrt::ParserError error_;
};

}  // namespace quench::nvinfer
