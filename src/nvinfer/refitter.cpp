#include "tensorrt/refitter.h"

#include <deque>

#include "nvinfer/objects.h"
#include "nvinfer/parser_error.h"

namespace quench::nvinfer {
namespace {

using Uses = std::vector<const tensorrt::NamedWeight*>;

/// Fills what the caller has room for, and gives the whole count.
int32_t list_uses(const Uses& uses, int32_t size, const char** layers, nv::WeightsRole* roles) {
  for (int32_t i = 0; i < size && i < std::ssize(uses); ++i) {
    if (layers != nullptr) layers[i] = uses[i]->layer.c_str();
    if (roles != nullptr) roles[i] = static_cast<nv::WeightsRole>(uses[i]->role);
  }
  return std::ssize(uses);
}

int32_t list_names(const Uses& uses, int32_t size, const char** names) {
  for (int32_t i = 0; names != nullptr && i < size && i < std::ssize(uses); ++i) {
    names[i] = uses[i]->name.c_str();
  }
  return std::ssize(uses);
}

nv::Weights weights_to_nv(const tensorrt::Weights& weights) {
  return {to_nv(weights.dtype), weights.values, weights.count};
}

class RefitterHandle final : public Reporting<nv::IRefitter> {
 public:
  RefitterHandle(const Reporter& reporter, const tensorrt::CudaEngine& engine)
      : Reporting(reporter), refitter(std::make_shared<tensorrt::Refitter>(engine)) {}

  int32_t getAll(int32_t size, const char** layers, nv::WeightsRole* roles) noexcept override {
    return log_.attempt(0, [&] { return list_uses(refitter->all_uses(), size, layers, roles); });
  }
  int32_t getMissing(int32_t size, const char** layers, nv::WeightsRole* roles) noexcept override {
    return log_.attempt(0,
                        [&] { return list_uses(refitter->missing_uses(), size, layers, roles); });
  }
  int32_t getAllWeights(int32_t size, const char** names) noexcept override {
    return log_.attempt(0, [&] { return list_names(refitter->all_names(), size, names); });
  }
  int32_t getMissingWeights(int32_t size, const char** names) noexcept override {
    return log_.attempt(0, [&] { return list_names(refitter->missing_names(), size, names); });
  }

  bool setWeights(const char* layer, nv::WeightsRole role, nv::Weights weights) noexcept override {
    return log_.attempt(false, [&] {
      const std::string& name = refitter->name_of(given(layer, "the layer's name"),
                                                  static_cast<tensorrt::WeightsRole>(role));
      return setNamedWeights(name.c_str(), weights, nv::TensorLocation::kHOST);
    });
  }
  bool setNamedWeights(const char* name, nv::Weights weights,
                       nv::TensorLocation location) noexcept override {
    return log_.succeeds([&] {
      refitter->set(given(name, "the name"),
                    {{from_nv(weights.type), weights.values, weights.count},
                     location == nv::TensorLocation::kDEVICE});
    });
  }
  bool unsetNamedWeights(const char* name) noexcept override {
    return log_.attempt(false, [&] { return refitter->unset(given(name, "the name")); });
  }
  nv::Weights getNamedWeights(const char* name) const noexcept override {
    return log_.attempt(nv::Weights(), [&] {
      return weights_to_nv(refitter->get(given(name, "the name")).weights);
    });
  }
  nv::TensorLocation getWeightsLocation(const char* name) const noexcept override {
    const bool on_device =
        log_.attempt(false, [&] { return refitter->get(given(name, "the name")).on_device; });
    return on_device ? nv::TensorLocation::kDEVICE : nv::TensorLocation::kHOST;
  }
  nv::Weights getWeightsPrototype(const char* name) const noexcept override {
    return log_.attempt(nv::Weights{nv::DataType::kFLOAT, nullptr, -1}, [&] {
      return weights_to_nv(refitter->prototype(given(name, "the name")));
    });
  }

  bool refitCudaEngine() noexcept override {
    return log_.succeeds([&] { refitter->refit(); });
  }
  bool refitCudaEngineAsync(cudaStream_t stream) noexcept override {
    return log_.succeeds([&] { refitter->refit(Stream{stream}); });
  }
  nv::ILogger* getLogger() const noexcept override { return log_.logger(); }

  std::shared_ptr<tensorrt::Refitter> refitter;  ///< A parser's refitter may outlive this one.
};

class ParserRefitterHandle final : public nvonnxparser::IParserRefitter {
 public:
  ParserRefitterHandle(Reporter reporter, std::shared_ptr<const tensorrt::Refitter> refitter)
      : log_(std::move(reporter)), refitter_(std::move(refitter)) {}

  bool refitFromBytes(const void* model, size_t size, const char* path) noexcept override {
    return log_.attempt(false, [&] {
      const std::span bytes(static_cast<const std::byte*>(given(model, "the model")), size);
      return take(refitter_->refit_from_bytes(bytes, text_or_empty(path)));
    });
  }
  bool refitFromFile(const char* path) noexcept override {
    return log_.attempt(false,
                        [&] { return take(refitter_->refit_from_file(given(path, "the path"))); });
  }

  int32_t getNbErrors() const noexcept override { return std::ssize(errors_); }
  const nvonnxparser::IParserError* getError(int32_t index) const noexcept override {
    return index >= 0 && index < getNbErrors() ? &errors_[index] : nullptr;
  }
  void clearErrors() noexcept override { errors_.clear(); }

 private:
  bool take(const std::vector<tensorrt::ParserError>& errors) {
    for (const tensorrt::ParserError& error : errors) {
      errors_.emplace_back(error);
      log_.write(Severity::error, error.description);
    }
    return errors.empty();
  }

  Reporter log_;
  std::shared_ptr<const tensorrt::Refitter> refitter_;
  std::deque<ParserErrorHandle> errors_;
};

}  // namespace

nv::IRefitter* new_refitter(const Reporter& reporter, const tensorrt::CudaEngine& engine) {
  return new RefitterHandle(reporter, engine);
}

nvonnxparser::IParserRefitter* new_parser_refitter(const Reporter& reporter,
                                                   nv::IRefitter& refitter) {
  return new ParserRefitterHandle(reporter, static_cast<RefitterHandle&>(refitter).refitter);
}

}  // namespace quench::nvinfer
