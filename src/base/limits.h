#pragma once

#include <cstddef>
#include <cstdint>

/// What keeps a small file from taking all time or memory. docs/safety.md states them.
namespace quench::limits {

inline constexpr int64_t nodes = 500'000;
inline constexpr size_t inputs = 10'000;
inline constexpr size_t rank = 64;
/// Subgraphs are read and imported by recursion, which must not exhaust the stack.
inline constexpr int subgraph_depth = 32;
/// What reading a model may take beside the weights that its files hold.
inline constexpr size_t reading_bytes = size_t{384} << 20U;
/// Of count_work, for importing a model or optimising a graph: this many, and more for each node.
inline constexpr int64_t steps = 20'000'000;
inline constexpr int64_t import_steps_per_node = 1'000;
inline constexpr int64_t optimising_steps_per_node = 10'000;
/// What folding may make and do, beside an amount for each stored weight.
inline constexpr int64_t folded_elements = int64_t{1} << 26U;
inline constexpr int64_t folding_operations = int64_t{1} << 31U;
/// Of a constant that the importer must compute, beyond those that it is computed from.
inline constexpr int64_t evaluated_elements = int64_t{1} << 24U;
/// The atoms in one size or index, which nesting can otherwise double at every node.
inline constexpr int64_t expression_atoms = 1'000'000;

}  // namespace quench::limits
