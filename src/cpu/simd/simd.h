#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "cpu/simd/chains.h"
#include "ir/scalar_op.h"

/// The inner loops that are compiled once for each instruction set.
namespace quench::cpu {

/// No vector is wider. Kernels may read and write this far past the end of an array of lanes.
inline constexpr int64_t widest_vector = 16;

/// The rows that the matrix kernel works on at once.
inline constexpr int kernel_rows = 6;

/// Into the second-level cache. GCC drops a loop that has nothing but its own prefetches.
inline void prefetch_to_read(const void* line) {
  __builtin_prefetch(line, 0, 2);
  asm volatile("");
}

/// Starts to take a cache line from the other cores. A plain prefetch would only share it.
inline void prefetch_to_write(const void* line) {
#ifdef __x86_64__
  asm volatile("prefetchw %a0" : : "p"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

/// An operand of an operation on many lanes: an array, or one value that serves them all.
struct Lanes {
  const void* data = nullptr;
  bool uniform = false;
};

struct MapCall {
  std::array<Lanes, 3> in;
  void* out = nullptr;
  int64_t count = 0;
  /// What to compute, for the kernel that serves any operation.
  ScalarOp op = ScalarOp::cast;
  DType from = DType::f32;
  DType to = DType::f32;
};
using MapKernel = void (*)(const MapCall&);

/// Reduces in[outer, length, inner] to out[outer, inner]. `length` is at least 1.
struct FoldCall {
  const void* in = nullptr;
  void* out = nullptr;
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;
};
using FoldKernel = void (*)(const FoldCall&);

/// Rows of a left operand that lie anywhere, each in several segments of equal length.
struct IndirectRows {
  const float* const* starts = nullptr;  ///< Segment s of row r is at starts[r * pitch + s].
  int64_t pitch = 1;
  int64_t count = 0;
  int64_t segments = 1;
  int64_t skip = 0;    ///< Where in each segment to begin,
  int64_t length = 0;  ///< and how many elements to take.
  /// A segment that starts here is padding, which need not be multiplied.
  const float* zeros = nullptr;
};

/// Multiplies x by clamp(x * scale + shift, least, greatest), as a hard swish does.
struct Gate {
  float scale = 1;
  float shift = 0;
  float least = 0;
  float greatest = 1;
};

/// What happens to finished sums: additions, bounds, a gate, then a store. Each part is optional.
struct Finish {
  struct Rows {
    float* data = nullptr;
    int64_t pitch = 0;

    Rows from(int64_t row, int64_t column) const {
      return {data == nullptr ? nullptr : data + (row * pitch + column), pitch};
    }
  };
  static constexpr size_t most_addends = 2;

  std::array<Rows, most_addends> addends;
  std::optional<float> least;
  std::optional<float> greatest;
  std::optional<Gate> gate;
  Rows out;  ///< Takes the place of the sums' own memory.

  Finish from(int64_t row, int64_t column) const {
    return {{addends[0].from(row, column), addends[1].from(row, column)},
            least,
            greatest,
            gate,
            out.from(row, column)};
  }
  bool does_nothing() const {
    return addends[0].data == nullptr && !least && !greatest && !gate && out.data == nullptr;
  }
};

/// c = a times b, or c += that. The rows of b and c are used in whole vectors.
struct PanelProduct {
  IndirectRows a;
  const float* b = nullptr;  ///< One row for each element of a row of `a`.
  int64_t b_pitch = 0;
  float* c = nullptr;
  int64_t c_pitch = 0;
  int64_t columns = 0;  ///< At most Simd::panel_width.
  bool accumulate = false;
  /// The `b` of the next call, to be fetched meanwhile. It need not be valid memory.
  const float* upcoming = nullptr;
  const Finish* finish = nullptr;
};

/// One place in a window: the offsets of its input and of its weights.
struct Tap {
  int64_t input = 0;
  int64_t weight = 0;
};

/// Rows of a depthwise convolution that have the same taps, each `step` further along the input.
struct Sweep {
  const float* x = nullptr;
  int64_t step = 0;
  const float* weights = nullptr;  ///< Read in whole vectors.
  std::span<const Tap> taps;
  int64_t first_row = 0;
  int64_t rows = 0;
};

/// As op::Attention has it.
inline constexpr float masking_bias = -1e30F;

/// A block of some rows of a softmax that is computed block by block.
struct SoftmaxBlock {
  static constexpr int64_t most_rows = 48;

  float* scores = nullptr;  ///< Used in whole vectors, as are the totals.
  int64_t pitch = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  float* max = nullptr;  ///< For each row, over the blocks so far,
  float* sum = nullptr;  ///< and likewise the sum of its weights.
  float* totals = nullptr;
  int64_t totals_pitch = 0;
  int64_t total_columns = 0;
  /// A score is its product times this, plus its bias; or the bias alone where that masks.
  float scale = 1;
  const float* biases = nullptr;
  int64_t bias_pitch = 0;
};

/// Tiles of four are evaluated at 0, at these and their negatives, and at infinity. They round less
/// than 1 and 2 do.
inline constexpr std::array<float, 2> winograd_roots = {0.625F, 1.5F};

/// The magnitude of a pixel is the greatest of its channels', or NaN if one is.
struct PatchMagnitudes {
  float largest = 0;
  /// Of the middle two pixels along each axis. The window of every output has one of those.
  float least_central = 0;
};

/// The transforms for a tile of outputs. Along an axis where it has size 1 there is none.
struct WinogradForm {
  int64_t height = 1;
  int64_t width = 1;
  /// From the patch under a tile, pixel by pixel. There must be a vector of channels or more.
  PatchMagnitudes (*to_points)(const float* const* pixels, int64_t channels, float* points,
                               int64_t pitch) = nullptr;
  /// Works in whole vectors.
  void (*from_points)(const float* points, int64_t pitch, int64_t channels, float* tile,
                      int64_t row_pitch, int64_t pixel_pitch) = nullptr;
};

struct PackedKernels;

struct Simd {
  std::string_view name;
  int64_t lanes = 0;
  int64_t panel_width = 0;
  /// The kernel of an operation on f32 operands, or null.
  MapKernel (*find_map)(ScalarOp op) = nullptr;
  FoldKernel (*find_fold)(ReduceOp op) = nullptr;
  /// Casts between f32 and the bits of f16, bf16, i8 or u8.
  MapKernel (*find_widening)(DType stored) = nullptr;
  MapKernel (*find_narrowing)(DType stored) = nullptr;
  /// round(x) + zero_point, clamped to the range of i8 or u8 and cast to it.
  MapKernel (*find_quantizer)(DType byte) = nullptr;
  void (*run_chain)(const ChainCall& call) = nullptr;
  /// to[c, r] = from[r, c], for elements of four bytes, however aligned. Pitches count elements.
  void (*transpose)(const std::byte* from, int64_t from_pitch, std::byte* to, int64_t to_pitch,
                    int64_t rows, int64_t columns) = nullptr;
  void (*multiply)(const PanelProduct& product) = nullptr;
  /// The same for one row and two whole panels, since one has too few sums to hide their latency.
  void (*multiply_row)(const PanelProduct& product, int64_t panel_pitch) = nullptr;
  /// Computes and finishes those rows of `sums`, for any number of columns.
  void (*multiply_depthwise)(const PanelProduct& sums, const Sweep& sweep) = nullptr;
  /// Only finishes: c holds the sums, for a.count rows and any number of columns.
  void (*finish)(const PanelProduct& product) = nullptr;
  /// scores[i] = the dot product of the query and row i of `keys`, both padded with zeros to whole
  /// vectors.
  void (*score_keys)(const float* query, const IndirectRows& keys, float* scores) = nullptr;
  /// Turns products into weights relative to the greatest so far, and rescales the `totals`
  /// to match. Returns whether any weight is other than 0.
  bool (*soften)(const SoftmaxBlock& block) = nullptr;
  std::array<WinogradForm, 3> winograd_forms;
  const PackedKernels* packed = nullptr;
};

/// The instruction sets that this processor has, best first.
std::vector<const Simd*> supported_simd();
/// The best of them, or the one that QUENCH_CPU_ISA names.
const Simd& simd();

}  // namespace quench::cpu
