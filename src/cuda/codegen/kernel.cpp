#include "cuda/codegen/kernel.h"

namespace quench::cuda {

TensorMap address_space_map(Math math, TensorMap::Axis columns, TensorMap::Axis rows) {
  const auto bytes = static_cast<int64_t>(byte_size(operand_type(math, 0)));
  return {.math = math,
          .axes = {std::move(columns),
                   std::move(rows),
                   {int64_t{1} << 30, 16 / bytes},
                   {int64_t{1} << 30, (int64_t{1} << 34) / bytes}}};
}

std::vector<KernelTactic> kernel_tactics(const TacticRequest& request) {
  const Task& task = request.region.task;
  if (request.region.next) return chain_tactics(request);
  if (request.region.prologue) return gemm_tactics(request);
  if (std::holds_alternative<std::monostate>(task)) return loop_tactics(request);
  if (std::holds_alternative<AttentionTask>(task)) return attention_tactics(request);
  if (const auto* matmul = std::get_if<MatMulTask>(&task); matmul != nullptr && matmul->packed) {
    return packed_tactics(request);
  }
  if (std::holds_alternative<MatMulTask>(task) || std::holds_alternative<ConvTask>(task)) {
    const std::vector<KernelTactic> depthwise = depthwise_tactics(request);
    return depthwise.empty() ? gemm_tactics(request) : depthwise;
  }
  if (std::holds_alternative<NmsTask>(task)) return {nms_tactic(request)};
  return ordering_tactics(request);
}

}  // namespace quench::cuda
