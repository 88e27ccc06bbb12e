#include "tensorrt/parser.h"

#include <deque>

#include "engine/front_ends.h"
#include "nvinfer/objects.h"
#include "nvinfer/parser_error.h"

namespace quench::nvinfer {
namespace {

class ParserHandle final : public nvonnxparser::IParser {
 public:
  ParserHandle(Reporter reporter, std::shared_ptr<NetworkState> network)
      : log_(std::move(reporter)), network_(std::move(network)) {}

  bool parse(const void* model, size_t size, const char* path) noexcept override {
    return loadModelProto(model, size, path) && parseModelProto();
  }
  bool parseFromFile(const char* path, int32_t /*verbosity*/) noexcept override {
    return log_.attempt(false, [&] { return take(parser_.load_file(given(path, "the path"))); }) &&
           parseModelProto();
  }
  bool loadModelProto(const void* model, size_t size, const char* path) noexcept override {
    return log_.attempt(
        false, [&] { return take(parser_.load(bytes_at(model, size), text_or_empty(path))); });
  }
  bool loadInitializer(const char* name, const void* data, size_t size) noexcept override {
    return log_.succeeds(
        [&] { parser_.replace_initializer(given(name, "the name"), bytes_at(data, size)); });
  }
  bool parseModelProto() noexcept override {
    return is_parsed_ =
               log_.attempt(false, [&] { return take(parser_.parse(network_in(*network_))); });
  }

  int32_t getNbErrors() const noexcept override { return std::ssize(errors_); }
  const nvonnxparser::IParserError* getError(int32_t index) const noexcept override {
    return index >= 0 && index < getNbErrors() ? &errors_[index] : nullptr;
  }
  void clearErrors() noexcept override { errors_.clear(); }

  bool supportsOperator(const char* name) const noexcept override {
    return log_.attempt(false, [&] { return supports_operator(given(name, "the name")); });
  }
  int64_t getNbSubgraphs() noexcept override { return std::ssize(parser_.subgraphs()); }
  bool isSubgraphSupported(int64_t index) noexcept override {
    return is_parsed_ && has_subgraph(index);
  }
  int64_t* getSubgraphNodes(int64_t index, int64_t& count) noexcept override {
    count = has_subgraph(index) ? std::ssize(parser_.subgraphs()[index]) : 0;
    return count > 0 ? const_cast<int64_t*>(parser_.subgraphs()[index].data()) : nullptr;
  }
  const nv::ITensor* getLayerOutputTensor(const char* node, int64_t index) noexcept override {
    return log_.make([&] {
      const auto id = tensorrt::node_output(network_in(*network_), given(node, "the name"), index);
      return id ? tensor_in(*network_, *id) : nullptr;
    });
  }

 private:
  static std::span<const std::byte> bytes_at(const void* data, size_t size) {
    return {static_cast<const std::byte*>(given(data, "the data")), size};
  }
  bool has_subgraph(int64_t index) { return index >= 0 && index < getNbSubgraphs(); }

  bool take(const std::vector<tensorrt::ParserError>& errors) {
    for (const tensorrt::ParserError& error : errors) {
      errors_.emplace_back(error);
      log_.write(Severity::error, error_text(error));
    }
    return errors.empty();
  }

  Reporter log_;
  std::shared_ptr<NetworkState> network_;
  tensorrt::Parser parser_;
  std::deque<ParserErrorHandle> errors_;
  bool is_parsed_ = false;
};

}  // namespace

nvonnxparser::IParser* new_parser(const Reporter& reporter, nv::INetworkDefinition& network) {
  return new ParserHandle(reporter, state_of(network));
}

}  // namespace quench::nvinfer
