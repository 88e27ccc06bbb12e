#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorrt/layers/kinds.h"

namespace quench::tensorrt {

onnx::Attribute attribute(std::string name, int64_t value);
onnx::Attribute attribute(std::string name, Dims values);
onnx::Attribute attribute(std::string name, std::string_view text);
onnx::Attribute real_attribute(std::string name, double value);

/// Checks the value of an enumeration that has `count` members.
int64_t checked_member(int64_t value, int64_t count, std::string_view enumeration);
/// The entry for that member, of a list that has one for each.
std::string_view by_member(int64_t value, std::string_view enumeration,
                           std::initializer_list<std::string_view> entries);

/// The type in which two others meet.
DType promoted(DType a, DType b);

/// An integer that a layer is given, by a setting or by an input.
struct Integer {
  std::optional<int64_t> known;
  Name list;  ///< If it is not known, this INT64 list of one element has it.
};

/// An added layer as its function sees it, and the nodes that the function has written so far.
///
/// Shapes and axes are the model's. With an implicit batch each tensor has one more axis than the
/// caller knows of, which is of size 1 if the tensor is the same for the whole batch.
class LayerWriter {
 public:
  LayerWriter(const Network& network, Deduction& deduction, LayerId id, Purpose purpose);

  const Network& network() const { return network_; }
  Purpose purpose() const { return purpose_; }
  const Layer& layer() const { return layer_; }
  /// With the defaults filled in.
  const LayerSettings& settings() const { return settings_; }
  const Name& output_key() const;
  /// What the caller wants the result converted to, in any of TensorRT's ways.
  std::optional<DType> wanted_type() const;

  // Inputs

  int input_count() const { return static_cast<int>(layer_.inputs.size()); }
  bool has_input(int i) const { return layer_.input(i).has_value(); }
  Name input(int i) const;
  DType dtype(int i) const;
  Dims shape(int i) const;
  int64_t rank(int i) const { return std::ssize(shape(i)); }
  Name input_as(int i, DType type);
  /// Where inputs from `first` on meet.
  DType common_type(int first = 0) const;
  void require_equal_ranks() const;
  /// An input that is a short list, or a scalar.
  std::vector<Integer> integers_of(int i);
  /// The same if there is such an input, and else the setting that it takes the place of.
  std::vector<Integer> integers_or(int i, const Dims& setting);

  // Axes, from the caller's to the model's

  /// 1 with an implicit batch, and else 0.
  int64_t hidden_axes() const { return network_.has_implicit_batch() ? 1 : 0; }
  int64_t axis(int64_t given, int64_t rank) const;
  /// Those of the settings' mask, in input 0.
  Dims masked_axes() const;
  int64_t only_masked_axis() const;

  // Writing

  using Attributes = std::vector<onnx::Attribute>;
  Name node(std::string_view op_type, std::vector<Name> inputs, Attributes attributes = {});
  std::vector<Name> node(std::string_view op_type, std::vector<Name> inputs, Attributes attributes,
                         int outputs);
  Name cast(const Name& x, DType type);
  Name constant(Tensor tensor);
  Name number(Scalar value, DType type);
  Name list(const Dims& values);
  Name list(const Integer& value);
  Name list(std::span<const Integer> values);
  /// The sizes of axes `first` to `end`, as a list.
  Name sizes(const Name& x, int64_t first, int64_t end);
  Name join(std::vector<Name> lists);
  /// A size of 0 means 0.
  Name reshape(const Name& x, const Name& sizes);
  Name transpose(const Name& x, const Dims& order);
  Name move_axis(const Name& x, int64_t rank, int64_t from, int64_t to);
  /// Borrowed weights, which must have that shape. A refitter finds them by their `role`.
  Name weights(const Weights& given, const Dims& shape, DType type, std::string_view role);

  /// Gives the results the names of the layer's outputs.
  onnx::Graph finish(const Results& results);

 private:
  TensorId input_id(int i) const;
  Name new_name();

  const Network& network_;
  Deduction& deduction_;
  const Layer& layer_;
  LayerSettings settings_;
  Purpose purpose_;
  onnx::Graph graph_;
  int names_ = 0;
};

}  // namespace quench::tensorrt
