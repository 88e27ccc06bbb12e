#pragma once

#include <concepts>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/control_flow.h"
#include "onnx/model.h"

namespace quench::importer {

class Scope;
struct Choice;
struct PackedSequence;

/// What a name in an ONNX graph stands for: a tensor, a sequence, nothing (an empty optional, or
/// an input that is left out), or a choice among those, which no operator's function sees.
/// Optionals exist only while importing, as do sequences that are not packed.
struct Item {
  Item() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  Item(Value tensor) : tensor(tensor), dtype(tensor->dtype) {}
  Item(Value tensor, DType dtype) : tensor(tensor), dtype(dtype) {}
  static Item sequence_of(std::vector<Item> elements);

  bool is_nothing() const { return tensor == nullptr && !sequence && !packed && !choice; }
  /// These throw Error if the item is of another kind.
  Value as_tensor() const;
  const std::vector<Item>& as_sequence() const;

  Value tensor = nullptr;
  /// In ONNX's terms. If it is not native, `tensor` has the same numbers in a type that is.
  DType dtype{};
  std::shared_ptr<const std::vector<Item>> sequence;
  std::shared_ptr<const PackedSequence> packed;
  std::shared_ptr<const Choice> choice;
};
using Items = std::vector<Item>;

using Attributes = std::map<std::string_view, const onnx::Attribute*>;

/// An attribute for OnnxNode::call.
struct Setting : onnx::Attribute {
  Setting(std::string_view key, Dims values);
  Setting(std::string_view key, std::integral auto value)
      : Setting(key, Dims{static_cast<int64_t>(value)}) {}
  Setting(std::string_view key, double value);
  Setting(std::string_view key, const char* value);
};

/// Counts from the end if negative. Throws Error if there is no such axis.
int resolve_axis(int64_t axis, int rank);
/// In the given order. Throws Error if one is repeated.
std::vector<int> resolve_axes(const Dims& axes, int rank);

/// Refuses a value that is not known while building, and says what it depends on.
[[noreturn]] void fail_unknown(Value value, std::string_view what);

/// An ONNX node as its operator's function sees it. Whatever is missing or ill-formed throws Error.
class OnnxNode {
 public:
  OnnxNode(const onnx::Node& node, Items inputs, Attributes attributes, int64_t opset, Scope& scope)
      : node_(node),
        inputs_(std::move(inputs)),
        attributes_(std::move(attributes)),
        opset_(opset),
        scope_(scope) {}

  ControlFlow& flow() const;
  Graph& graph() const { return flow().graph; }
  int64_t opset() const { return opset_; }
  bool shares_caches() const;  ///< See ImportOptions.
  /// Differs for each node, and for each call of the function that it is in. It follows from names
  /// alone, and so is the same in every variant and in a model that is cut short.
  uint64_t identity() const;
  /// The current trip of each loop that the node is in.
  const std::vector<Expr>& trips() const;
  /// The node, with the attributes that it takes from its function's caller filled in.
  onnx::Node resolved() const;
  int output_count() const { return static_cast<int>(node_.outputs.size()); }
  bool has_output(int i) const { return i < output_count() && !node_.outputs[i].empty(); }

  // Inputs

  const Items& items() const { return inputs_; }
  const Item& item(int i) const;
  /// Nothing, if it is left out.
  Item optional_item(int i) const { return has_input(i) ? inputs_[i] : Item(); }
  bool has_input(int i) const { return i < std::ssize(inputs_) && !inputs_[i].is_nothing(); }
  Value input(int i, int least_rank = 0) const;
  Value input_of_rank(int i, int rank) const;
  std::vector<Value> inputs() const;
  /// An input with one element, as a tensor without axes.
  Value scalar_input(int i) const;

  // Inputs that are lists of a few integers. Those that depend on data are read during the run.

  /// Each as a tensor without axes.
  std::vector<Value> elements(int i) const;
  Shape sizes(int i) const;
  Expr size(int i) const;
  /// These may be negative or vast. `hint` is a typical one.
  Shape offsets(int i, int64_t hint) const;
  /// For a list that is an attribute in early operator sets and input `i` in later ones.
  Shape offsets_from(std::string_view attribute, int i, int64_t hint) const;

  // Inputs that must be known while building

  Dims known_integers(int i) const;
  int64_t known_integer(int i) const;
  std::vector<double> known_reals(int i) const;
  std::optional<Dims> integers_from(std::string_view attribute, int i) const;

  // Attributes. Without a fallback they are required.

  bool has(std::string_view name) const { return attributes_.contains(name); }
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {}) const;
  bool flag(std::string_view name, bool fallback = false) const;
  double real(std::string_view name, std::optional<double> fallback = {}) const;
  std::string text(std::string_view name, const char* fallback = nullptr) const;
  /// One of `choices`, of which the first is the default.
  std::string choice(std::string_view name, std::initializer_list<std::string_view> choices) const;
  DType dtype(std::string_view name, std::optional<DType> fallback = {}) const;
  int axis(int rank, std::optional<int64_t> fallback = {}) const;  ///< The attribute "axis".
  Tensor tensor(std::string_view name) const;
  const onnx::Graph& subgraph(std::string_view name) const;
  // These are empty if the attribute is missing.
  Dims integers(std::string_view name) const;
  std::vector<float> reals(std::string_view name) const;
  std::vector<std::string> texts(std::string_view name) const;
  /// `count` integers, all `fallback` if the attribute is missing.
  Dims integers(std::string_view name, int count, int64_t fallback) const;

  /// Imports a subgraph, which sees the names that this node sees, and gives its outputs. A loop's
  /// body is told its trip.
  Items run(const onnx::Graph& subgraph, const Items& arguments, const Expr& trip = 0) const;
  /// Applies one of ONNX's own operators in this node's place, as the newest operator set has it.
  Items call(std::string_view op_type, Items inputs,
             const std::vector<Setting>& settings = {}) const;

 private:
  const onnx::Attribute& attribute(std::string_view name) const;
  std::optional<Shape> known_list(int i) const;
  Shape measured_list(int i, const Expectation& expected) const;

  const onnx::Node& node_;
  Items inputs_;
  Attributes attributes_;
  int64_t opset_;
  Scope& scope_;
};

}  // namespace quench::importer
