#pragma once

#include <cstddef>
#include <cstdint>

/// What keeps a small file from taking all time or memory. docs/safety.md states them.
namespace quench::limits {

inline constexpr int64_t nodes = 500'000;
/// Functions are inlined and short loops unrolled, so a small file could expand without end.
inline constexpr int64_t expanded_nodes = 2'000'000;
inline constexpr size_t inputs = 10'000;
inline constexpr size_t rank = 64;
/// Subgraphs are read and imported by recursion, which must not exhaust the stack.
inline constexpr int subgraph_depth = 32;
/// Of functions and subgraphs together.
inline constexpr int scope_depth = 64;
/// What reading a model may take beside the weights that its files hold.
inline constexpr size_t reading_bytes = size_t{384} << 20U;
/// Of count_work, for importing a model or optimising a graph: this many, and more for each node.
inline constexpr int64_t steps = 20'000'000;
inline constexpr int64_t import_steps_per_node = 1'000;
inline constexpr int64_t optimising_steps_per_node = 10'000;
/// What folding may make and do, and how much more for each element of the constants that it reads.
inline constexpr int64_t folded_elements = int64_t{1} << 26U;
inline constexpr int64_t folded_elements_per_stored = 16;
inline constexpr int64_t folding_operations = int64_t{1} << 31U;
inline constexpr int64_t folding_operations_per_stored = 64;
/// Of a constant that the importer must compute, beyond those that it is computed from.
inline constexpr int64_t evaluated_elements = int64_t{1} << 24U;
/// The atoms in one size or index, which nesting can otherwise double at every node.
inline constexpr int64_t expression_atoms = 1'000'000;

}  // namespace quench::limits
