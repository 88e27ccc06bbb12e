#pragma once

#include <optional>
#include <string>

#include "cuda/codegen/attention/attention.h"

/// What the two kernels for few queries share. See kernels/attention_merge.cuh.
namespace quench::cuda {

/// The cluster that every GPU with clusters can run.
inline constexpr int portable_cluster = 8;

/// The constants of DecodeBlock.
struct DecodeBlock {
  int threads = 128;
  int rows = 1;
  int columns = 4;
  int row_warps = 1;
  int kv_splits = 1;
  int min_blocks = 1;  ///< For the launch bounds.
  int tile_bytes = 0;  ///< The shared memory that the kernel itself uses.
};

/// k or v, as `select(is_kept, values, 0)`. A cache's padding is hidden like that, and need not be
/// read.
struct MaskedOperand {
  Function values;
  Function is_kept;  ///< The same in every column.
};
MaskedOperand split_mask(const Function& operand);
/// `bool name(batch, key, bool exists)`.
void add_mask(KernelWriter& writer, std::string_view name, const Function& is_kept);

/// The type of the vectors, if the function only chooses where to load one from, as between a cache
/// and a new token. A thread then holds them as they lie in memory.
std::optional<DType> loaded_type(const Attention& attention, const Function& operand, int width);
/// For such a function: `T* name(batch, key, column, bool& inside)`, which clears `inside`
/// where the vector is zeros.
void add_chosen_address(KernelWriter& writer, std::string_view name, const Function& operand);

/// How many of the first keys and values are the model's inputs, and so may be loaded while the
/// kernel before still runs.
Expr settled_keys(const Attention& attention, int width);

/// The most consecutive rows, up to `most`, that have the same keys and values, and that divide the
/// others evenly.
int shared_rows_of(const Attention& attention, int most);

/// The typical number of keys, with room for a KV cache to grow.
int64_t keys_with_room(const Attention& attention);

/// The most blocks of a cluster that are worth trying; 1 without clusters.
int largest_cluster(const Gpu& gpu);

/// Adds what both kernels read, in vectors of `width` columns, to a writer that has the rest.
KernelTactic few_queries_tactic(const Attention& attention, KernelWriter& writer,
                                const DecodeBlock& block, int width, std::string_view kernel,
                                std::string name);

}  // namespace quench::cuda
