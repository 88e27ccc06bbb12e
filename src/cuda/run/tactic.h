#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "cuda/codegen/kernel.h"
#include "cuda/driver/graph.h"
#include "cuda/driver/memory.h"
#include "cuda/jit/kernel_store.h"
#include "cuda/run/buckets.h"

namespace quench::cuda {

/// Where a tactic's memory is.
struct Addresses {
  Address sizes = 0;
  /// The canonical region's buffers, then the tactic's own. For a caller's buffer, that of its
  /// slot.
  std::vector<Address> buffers;
  Address scratch = 0;
  Hints hints;  ///< Only for a tactic that is one kernel. It fills in the block share.
  std::span<const float> parameters;  ///< The canonical region's.
};

/// A planned call of cuBLASLt or cuDNN, for fixed sizes.
struct LibraryCall {
  std::string name;            ///< Tells the algorithm, and is the same in every process.
  size_t workspace_bytes = 0;  ///< Taken from the scratch.
  /// Thread-safe.
  std::function<void(const Addresses&, CUstream)> enqueue;
};

struct KernelCall {
  Kernel kernel;
  LoadedKernel loaded;
};

/// A buffer that only one tactic knows of.
struct OwnBuffer {
  DType dtype = DType::f32;
  int64_t size = 0;
  /// A constant buffer that this holds in another type. Without one it is a temporary.
  std::optional<int> converted_from;

  size_t bytes() const { return byte_size(dtype, size); }
};

/// One way to run a canonical region: calls that follow one another.
struct Tactic {
  std::string name;
  std::vector<std::variant<KernelCall, LibraryCall>> calls;
  Expr scratch_bytes;
  std::vector<OwnBuffer> buffers;
  /// How many nodes its library call adds to a graph. Counted once the tactic has been chosen.
  int library_launches = 0;
  /// If set, its blocks claim so much shared memory that no multiprocessor gets more than its
  /// share.
  std::optional<Gpu> spread;
  std::optional<double> power_factor;  ///< See KernelTactic.

  /// For a library's tactic: how much longer the best generated one took, in percent.
  int lead = 0;
  /// Those that stand in for it in other buckets, by the fewest and the most `rows` there. Each is
  /// planned for the most, and leaves rubbish in those that a call does not have.
  std::map<std::pair<int64_t, int64_t>, std::shared_ptr<Tactic>> padded;
  Expr rows;

  static Tactic of(KernelTactic generated);

  /// If so, it serves only the sizes that it was made for.
  bool calls_library() const;
  /// Null if none of `padded` serves the bucket.
  const Tactic* padded_for(const Bucket& bucket) const;
  bool can_run_backwards() const;
  /// Along the first axis of the grid; 0 unless the tactic is one kernel.
  int64_t blocks(const Bucket& bucket) const;
  /// With those of `padded`, as in link().
  std::vector<const std::string*> sources() const;
  /// Finds its kernels in the store. Throws Error if one did not compile.
  void link(const KernelStore& store);

  /// Blocks that start early go wherever there is room, and so may crowd into the multiprocessors
  /// that the kernel before leaves first. Whether spreading them would change that.
  bool may_crowd(const Gpu& gpu, const Bucket& bucket) const;
  Tactic spread_over(const Gpu& gpu) const;
  std::string spread_name() const { return name + " spread"; }

  /// Scratch and temporaries.
  size_t workspace_bytes(const Bucket& bucket) const;
  /// Completes `addresses`, which has the region's buffers: scratch and temporaries go in
  /// `workspace`, and `converted` says where each converted constant is.
  void place(Addresses& addresses, Address workspace,
             const std::function<Address(int buffer, DType dtype)>& converted) const;
  /// Leaves out kernels that have no work in the bucket.
  int launch_count(const Bucket& bucket) const;
  Frontier record(GraphRecorder& recorder, const Bucket& bucket, const Addresses& addresses,
                  Frontier after) const;
};

}  // namespace quench::cuda
