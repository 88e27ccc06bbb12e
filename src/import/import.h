#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/control_flow.h"

namespace quench {

namespace onnx {
struct Model;
struct Node;
}  // namespace onnx

// The hints of a dynamic axis without a range: an input's first, and any other.
inline constexpr int64_t typical_batch = 1;
inline constexpr int64_t typical_length = 128;

struct AxisRange {
  int64_t min = 0;
  int64_t hint = 1;
  int64_t max = 0;
};

struct ImportOptions {
  /// For each axis of the named inputs. Dynamic axes of other inputs may have any size.
  std::map<std::string, std::vector<AxisRange>> ranges;
  /// See Graph::may_assume. Unlisted dynamic axes are then also taken not to be empty.
  bool may_assume = true;
  /// The inputs that are state, by the output that gives each its next value.
  std::map<std::string, std::string> state;
  /// Whether GroupQueryAttention writes only the new tokens, as it does where its past and its
  /// present share memory. Otherwise it also clears what follows them.
  bool shares_caches = false;
  /// If set, is shown each tensor that a node of the main graph gives, perhaps more than once.
  std::function<void(const std::string& name, DType dtype, const Shape& shape)> observe;
  /// If set, may replace what a node of the main graph reads. Inputs that are not ordinary float
  /// tensors are null.
  std::function<void(const onnx::Node& node, std::span<Value> inputs)> adapt_inputs;
  /// If set, gives the node for each initializer of the main graph. One whose type is not native
  /// comes as its bytes.
  std::function<Value(Graph& graph, const std::string& name, const Tensor& tensor)> weight;
};

/// Throws Error; every unsupported operator is listed in one message.
std::unique_ptr<ControlFlow> import_model(const onnx::Model& model, const ImportOptions& options);

}  // namespace quench
