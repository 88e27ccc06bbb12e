#pragma once

#include <bit>
#include <memory>
#include <string_view>
#include <vector>

#include "cuda/libraries/epilogue.h"
#include "cuda/run/tactic.h"

namespace quench::cuda {

/// The rest of an attention, whose views have the axes batch, head, token and column. Several
/// heads of q may share one of k or v.
struct LibraryAttention {
  float scale = 1;
  bool is_causal = false;  ///< Whether query i sees only the keys up to i.
  View v;
};

/// A product, convolution or attention of fixed sizes, none of them 0, in the arena and the
/// weights.
struct LibraryProblem {
  View first;   ///< A product's a, a convolution's x, or q.
  View second;  ///< b, w or k.
  std::optional<op::Conv> conv;
  Math math = Math::f32;
  Epilogue epilogue;
  std::optional<LibraryAttention> attention;
};

/// Which of a library's algorithms to plan.
struct Selection {
  int effort = 3;
  size_t workspace_limit = 0;
  std::string_view name;  ///< If not empty, just the one with this name.

  bool includes(std::string_view algorithm) const { return name.empty() || name == algorithm; }
};

class Library {
 public:
  virtual ~Library() = default;
  /// Deterministic algorithms that accumulate in float32, the likeliest first. None if the
  /// library cannot do the problem. Thread-safe. The library must outlive the calls.
  virtual std::vector<LibraryCall> plan(const LibraryProblem& problem,
                                        const Selection& selection) const = 0;
};

/// These throw Error if the library is not installed.
std::unique_ptr<Library> open_cublaslt(const Context& context);
std::unique_ptr<Library> open_cudnn(const Context& context);

inline void* pointer_to(const View& view, const Addresses& addresses) {
  return pointer_at(addresses.buffers[view.buffer] + byte_size(view.dtype, view.offset));
}

/// The alignment of the view's first element, in bytes.
inline size_t alignment_of(const View& view) {
  const size_t offset = byte_size(view.dtype, view.offset) | buffer_alignment;
  return size_t{1} << std::countr_zero(offset);
}

}  // namespace quench::cuda
