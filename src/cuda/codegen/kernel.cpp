#include "cuda/codegen/kernel.h"

namespace quench::cuda {

std::vector<KernelTactic> kernel_tactics(const TacticRequest& request) {
  const Task& task = request.region.task;
  if (std::holds_alternative<std::monostate>(task)) return loop_tactics(request);
  if (std::holds_alternative<AttentionTask>(task)) return attention_tactics(request);
  if (std::holds_alternative<MatMulTask>(task) || std::holds_alternative<ConvTask>(task)) {
    const std::vector<KernelTactic> depthwise = depthwise_tactics(request);
    return depthwise.empty() ? gemm_tactics(request) : depthwise;
  }
  if (std::holds_alternative<NmsTask>(task)) return {nms_tactic(request)};
  return ordering_tactics(request);
}

}  // namespace quench::cuda
