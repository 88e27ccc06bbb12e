#include "cuda/libraries/libraries.h"

namespace quench::cuda {

const Library* Libraries::library_for(const Task& task, const Log& log) {
  const bool multiplies = std::holds_alternative<MatMulTask>(task);
  const auto* attention = std::get_if<AttentionTask>(&task);
  const bool attends = attention != nullptr && is_half(operand_type(attention->math, 0));
  if (!multiplies && !attends && !std::holds_alternative<ConvTask>(task)) return nullptr;
  if (multiplies && std::get<MatMulTask>(task).packed) return nullptr;
  // They would run the real GPU's kernels, and hide those that are to be tested.
  if (resources_->context.gpu.is_emulated && resources_->switches.tactic_prefix.empty()) {
    return nullptr;
  }
  LazyLibrary& library = multiplies ? cublaslt_ : cudnn_;
  const std::scoped_lock lock(mutex_);
  if (!library) {
    const Context& context = resources_->context;
    try {
      library = multiplies ? open_cublaslt(context) : open_cudnn(context);
    } catch (const Error& error) {
      log.notice(Severity::info,
                 fmt::format("{}. Quench's own kernels take its place; see `quench doctor`",
                             error.what()));
      library.emplace();
    }
  }
  return library->get();
}

}  // namespace quench::cuda
