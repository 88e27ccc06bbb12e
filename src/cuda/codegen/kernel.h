#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "schedule/schedule.h"

/// Generating CUDA source. Nothing in this folder needs a GPU or a CUDA library.
namespace quench::cuda {

struct Gpu {
  int architecture = 90;  ///< 75, 80, 86, 90, 100, 120, ...
  int multiprocessors = 132;
  int shared_bytes = 227 * 1024;  ///< The most that one block may ask for.
  bool portable = false;          ///< Keep to what every GPU has, even on Hopper.
  bool has_tensor_cores = true;
  bool has_early_edges = true;  ///< Whether the driver's graphs can start a kernel early.
  bool is_emulated = false;     ///< By a newer GPU, whose driver compiles the kernels' PTX.
  bool shuns_wgmma = false;     ///< Hopper runs the kernels of later GPUs, which have none.
  bool has_ptx_8_4 = true;      ///< Whether its NVRTC is 12.4 or later.
  int64_t l2_bytes = 50 << 20;
  double memory_bytes_per_microsecond = 3.35e6;

  bool has_hopper_kernels() const { return architecture == 90 && !portable && !shuns_wgmma; }
  /// PTX 8.4 added wgmma of unsigned by signed bytes, and mma.sync of FP8.
  bool has_wgmma_for(Math math) const {
    return has_hopper_kernels() && (math != Math::u8 || has_ptx_8_4);
  }
  bool multiplies_fp8() const {
    return has_hopper_kernels() || (architecture >= 89 && has_ptx_8_4);
  }
  bool has_tma() const { return architecture >= 90 && !portable; }
  /// If so, kernels are compiled with QUENCH_EARLY_LAUNCH defined.
  bool launches_early() const { return architecture >= 90 && !portable && has_early_edges; }
};

/// A tensor as TMA sees it: the arguments of cuTensorMapEncodeTiled, without interleaving and with
/// zeros outside. The swizzle is as wide as the box: 32, 64 or 128 bytes.
struct TensorMap {
  struct Axis {
    Expr size;           ///< Like the grid, it may be evaluated for greater sizes.
    int64_t stride = 1;  ///< In elements; 1 on the first axis.
    int box = 1;
    int step = 1;  ///< The box takes every step-th of the elements that it spans.
  };
  std::optional<int> buffer;  ///< A constant or a temporary. Without one, it starts at `sizes`.
  int64_t offset = 0;
  Math math = Math::f16;   ///< tf32 is CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, which rounds.
  std::vector<Axis> axes;  ///< Two to five, the innermost first.
};

/// A map of the matrices with these columns and rows at every aligned address. So it serves a
/// caller's pointer, and an offset that depends on the sizes, without being encoded anew. Its last
/// two coordinates are the distance from `sizes`, modulo 2^64, in units of 16 and of 2^34 bytes. It
/// cannot start at address 0: TMA touches the start of a map for a box that lies outside it.
TensorMap address_space_map(Math math, TensorMap::Axis columns, TensorMap::Axis rows);

/// Cache hints, which speed up the kernels before and after a launch. No result depends on them.
struct Hints {
  /// Each block starts bringing its share of these into the L2 cache. All are multiples of 16.
  uint64_t later_weights = 0;
  int bytes = 0;
  int block_share = 0;
  int backwards = 0;  ///< If set, the first blocks of a reversible kernel take the last work.
};

/// One generated kernel, right for all values of the symbols in their ranges.
///
/// Its parameters are `const long long* sizes` (the symbols by id, in device memory), one pointer
/// for each of `buffers`, a pointer to scratch, and Hints. For an input or output buffer
/// the parameter is the address of a slot in device memory that holds the caller's pointer. Last
/// come a CUtensorMap, by value, for each of `tensor_maps`, and a float for each of `parameters`.
///
/// It may start before the kernels that it depends on have finished. Until it has called
/// `wait_for_inputs()`, which every block does even if it has no work, it reads only sizes, slots,
/// constant buffers and the model's inputs, and writes nothing.
struct Kernel {
  /// One `extern "C"` kernel, called QUENCH_KERNEL: the compiler defines that name. It includes
  /// embedded headers, and names no buffer by its number, so like layers have equal sources.
  std::string source;
  std::vector<int> buffers;
  std::vector<TensorMap> tensor_maps;
  std::vector<int> parameters;  ///< Positions among the schedule's.
  /// Never shrinks as a symbol grows. A grid made for greater sizes works too.
  std::array<Expr, 3> grid = {1, 1, 1};
  int threads = 128;
  int shared_bytes = 0;  ///< Dynamic shared memory.
  std::array<int, 3> cluster = {1, 1, 1};
  bool is_reversible = false;  ///< See Hints.
};

/// One way to run a region with generated kernels, one after another.
struct KernelTactic {
  std::string name;  ///< Stable and unique for the region, as "gemm 128x64 stages=4".
  std::vector<Kernel> kernels;
  Expr scratch_bytes;  ///< Shared by the kernels; uninitialised.
  /// Set for a large product. Among the region's tactics, it is how much more each slows down once
  /// the GPU has met its power limit, which a race is too short to show.
  std::optional<double> power_factor;
};

struct TacticRequest {
  const Schedule& schedule;
  const Region& region;
  Gpu gpu;
  std::span<const int64_t> symbols;  ///< The sizes to be fast at.
  int effort = 3;                    ///< As in CompileOptions.
  /// If set, tactics whose names are not the start of this may be left out, even all of them.
  std::string_view only;

  bool wants(std::string_view name) const { return only.empty() || only.starts_with(name); }
};

/// The tactics worth timing for any region, the likeliest first. Never empty. Deterministic.
std::vector<KernelTactic> kernel_tactics(const TacticRequest& request);

/// Whether a chain has tactics, and they might beat two kernels.
bool is_worth_chaining(const TacticRequest& request);

// By kind of task.
std::vector<KernelTactic> loop_tactics(const TacticRequest& request);       ///< No task.
std::vector<KernelTactic> gemm_tactics(const TacticRequest& request);       ///< MatMul and Conv.
std::vector<KernelTactic> depthwise_tactics(const TacticRequest& request);  ///< May be empty.
std::vector<KernelTactic> chain_tactics(const TacticRequest& request);      ///< Likewise.
std::vector<KernelTactic> packed_tactics(const TacticRequest& request);     ///< Packed weights.
std::vector<KernelTactic> attention_tactics(const TacticRequest& request);
std::vector<KernelTactic> ordering_tactics(const TacticRequest& request);  ///< Scan and Sort.
KernelTactic nms_tactic(const TacticRequest& request);

/// The files of src/cuda/kernels/, embedded at build time.
struct Header {
  std::string_view name;  ///< "prelude.cuh"
  std::string_view text;  ///< Followed by a NUL.
};
std::span<const Header> embedded_headers();

}  // namespace quench::cuda
