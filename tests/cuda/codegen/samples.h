#pragma once

#include <vector>

#include "cuda/codegen/kernel_trials.h"
#include "support/dice.h"

/// Graphs that between them reach each kind of kernel and layout.
namespace quench::testing {

std::vector<Sample> pointwise_samples();
std::vector<Sample> reduction_samples();
std::vector<Sample> ordering_samples();
std::vector<Sample> nms_samples();
std::vector<Sample> depthwise_samples();
/// For Hopper.
std::vector<Sample> prologue_samples();
std::vector<Sample> quantized_samples();
/// For GPUs from Ada on.
std::vector<Sample> fp8_samples();
/// Every scalar operation on every type that it has.
std::vector<Sample> scalar_samples();
std::vector<Sample> attention_samples();
/// Those that TMA can load, with several blocks of queries and several tiles of keys.
std::vector<Sample> pipelined_samples();
std::vector<Sample> decoding_samples();
/// Steps that return their KV cache with the new tokens appended.
std::vector<Sample> cache_copy_samples();
/// Multi-query attention, whose queries, keys and values are slices of one product's result.
std::vector<Sample> shared_head_samples();
std::vector<Sample> random_samples(uint64_t first_seed, int count);

Sample layer_norm_sample(DType dtype, int64_t rows, int64_t columns);
Sample transpose_sample(int64_t channels, int64_t pixels);
Sample pooling_sample(int64_t window, int64_t side, int64_t channels);

// For writing them.

inline Value input(Graph& graph, DType dtype, Shape shape) {
  return graph.add_input(fmt::format("x{}", graph.inputs.size()), dtype, std::move(shape));
}
/// Seen as float32.
inline Value float_input(Graph& graph, DType dtype, Shape shape) {
  return ir::cast(input(graph, dtype, std::move(shape)), DType::f32);
}
inline Value weight(Graph& graph, const Dims& dims) {
  return ir::constant(graph, Dice(graph.node_count()).tensor(DType::f32, dims));
}
inline void output(Value value) {
  value->graph->outputs.push_back({fmt::format("y{}", value->graph->outputs.size()), value});
}

}  // namespace quench::testing
