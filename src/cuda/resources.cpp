#include "cuda/resources.h"

namespace quench::cuda {

const Instruments& Resources::instruments() {
  const std::scoped_lock lock(mutex_);
  if (!instruments_) instruments_.emplace(context);
  return *instruments_;
}

const Library* Resources::library_for(const Task& task, const Log& log) {
  const bool multiplies = std::holds_alternative<MatMulTask>(task);
  if (!multiplies && !std::holds_alternative<ConvTask>(task)) return nullptr;
  LazyLibrary& library = multiplies ? cublaslt_ : cudnn_;
  const std::scoped_lock lock(mutex_);
  if (!library) {
    try {
      library = multiplies ? open_cublaslt(context) : open_cudnn(context);
    } catch (const Error& error) {
      log(Severity::info, "{}. Quench's own kernels take its place", error.what());
      library.emplace();
    }
  }
  return library->get();
}

}  // namespace quench::cuda
