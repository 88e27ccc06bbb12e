#pragma once

#include <quench/model.h>

#include <memory>
#include <optional>
#include <vector>

#include "onnx/model.h"

namespace quench {

/// Imports a graph piece by piece, to tell its tensors' types while it is being written. A piece
/// costs no more than its own nodes, and sizes stay symbolic from one piece to the next.
class StepwiseImport {
 public:
  /// A tensor that has been declared or imported.
  using Handle = size_t;

  /// The pieces may call these.
  explicit StepwiseImport(std::vector<onnx::Function> functions);
  ~StepwiseImport();

  /// A tensor of unknown elements.
  Handle declare(DType dtype, const Dims& shape);
  /// Gives the piece's outputs. Throws Error.
  std::vector<Handle> run(onnx::Graph piece, const onnx::Opsets& opsets,
                          const std::vector<Handle>& inputs);

  /// Absent for what is not a tensor of one rank.
  std::optional<TensorType> type_of(Handle tensor) const;
  /// An element of a list of integers, or of a scalar, if it is the same in every run.
  std::optional<int64_t> element_of(Handle tensor, int64_t position) const;

  /// Pieces require things of the sizes, which later pieces count on. `rewind` forgets those that
  /// came after the `mark`, for when a piece is withdrawn.
  size_t mark() const;
  void rewind(size_t mark);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace quench
