#pragma once

#include <vector>

#include "cuda/codegen/kernel_writer.h"

namespace quench::cuda {

/// As Bias in kernels/attention_problem.cuh.
enum class BiasKind : std::uint8_t { none, by_key, by_position, by_score };

/// A request's AttentionTask with its batch axes joined, so that every function has three axes.
struct Attention {
  static constexpr int row_axis = 1;
  static constexpr int column_axis = 2;

  explicit Attention(const TacticRequest& request);

  /// A writer whose Problem has the sizes.
  KernelWriter writer() const;
  /// Whether the rows of q, k or v are contiguous in memory, rather than the columns.
  bool is_transposed(const Function& operand) const;
  bool scale_varies_by_key() const;
  /// What the kernels that work in tiles need to know of the bias and the scale.
  void add_bias_facts(KernelWriter& writer) const;

  const TacticRequest& request;
  Function q, k, v, scale, bias;
  std::optional<Access> k_copy, v_copy;
  Math math;
  Expr batches;
  Expr queries;
  Expr keys;
  int key_columns;
  int value_columns;
  BiasKind bias_kind;
};

/// See kernels/attention_flash.cuh. None if a tile does not fit in shared memory.
std::vector<KernelTactic> flash_attention_tactics(const Attention& attention);
/// See kernels/attention_pipelined.cuh. None unless TMA can load all three operands.
std::vector<KernelTactic> pipelined_attention_tactics(const Attention& attention);
/// See kernels/attention_decode.cuh.
std::vector<KernelTactic> decode_attention_tactics(const Attention& attention);
/// See kernels/attention_stream.cuh. None unless k and v lie in memory as the halves to multiply.
std::vector<KernelTactic> stream_attention_tactics(const Attention& attention);

}  // namespace quench::cuda
