#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/stepwise_import.h"
#include "tensorrt/network.h"

namespace quench::tensorrt {

/// Says which layer is at fault, so that the layers after it need not.
class LayerError : public Error {
 public:
  using Error::Error;
};

/// The types of a network's tensors. The importer finds them, from the nodes that each layer
/// becomes, so they are those that the engine will have. Each layer is imported once, when a tensor
/// that depends on it is first asked about. Shapes here include an implicit batch.
class Deduction {
 public:
  explicit Deduction(const std::optional<Model>& parsed);

  /// It has a shape. Throws LayerError.
  TensorType type_of(const Network& network, TensorId id);
  /// Also for a layer that is not yet valid, as one whose other inputs are still to be set.
  std::optional<DType> likely_dtype(const Network& network, TensorId id);
  /// See StepwiseImport::element_of.
  std::optional<int64_t> element_of(const Network& network, TensorId id, int64_t position);

  /// Forgets the tensor, and all that depend on it.
  void forget(const Network& network, TensorId id);

 private:
  using Handle = StepwiseImport::Handle;
  struct Entry {
    enum class State : std::uint8_t { unknown, pending, done };
    State state = State::unknown;
    std::optional<Handle> handle;
    std::optional<DType> dtype;
    std::shared_ptr<const std::string> problem;  ///< Why there is no handle.
    size_t mark = 0;                             ///< The import's, before this tensor.
  };

  const Entry& deduce(const Network& network, TensorId id);
  Handle handle_of(const Network& network, TensorId id);
  void settle(const Network& network, TensorId id);
  Handle import_leaf(const Network& network, TensorId id);
  std::vector<Handle> import_layer(const Network& network, LayerId id);
  Handle declare_boundary(const Network& network, const Layer& layer);

  StepwiseImport import_;
  std::vector<Entry> entries_;  ///< By tensor.
};

}  // namespace quench::tensorrt
