#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "import/onnx_node.h"

namespace quench::importer {

constexpr int64_t oldest_opset = 7;
constexpr int64_t newest_opset = 29;

/// TensorRT finds a plugin by the node's type alone.
constexpr std::string_view any_domain = "*";
/// That of ONNX Runtime's contrib operators.
constexpr std::string_view microsoft = "com.microsoft";

/// What an operator's function returns: one output or several.
struct Outputs : Items {
  // NOLINTBEGIN(google-explicit-constructor)
  Outputs(Value only) : Items{Item(only)} {}
  Outputs(const Item& only) : Items{only} {}
  Outputs(Items items) : Items(std::move(items)) {}
  // NOLINTEND(google-explicit-constructor)
  Outputs(std::initializer_list<Item> items) : Items(items) {}
};

/// What is done about element types around an operator's function.
enum class Types : std::uint8_t {
  as_given,
  /// Half inputs are given as f32, and the first output gets the first input's type. So a formula
  /// of several steps rounds once, and cannot overflow on the way.
  widened,
  /// The operator only moves the elements of its first input, which may be of a narrow type.
  moved,
};

struct Operator {
  std::string_view name;
  std::function<Outputs(const OnnxNode&)> function;
  Types types = Types::as_given;
  std::string_view domain;

  Items apply(const onnx::Node& node, Items inputs, Attributes attributes, int64_t opset,
              Scope& scope) const;
};
using Operators = std::vector<Operator>;

// One for each file in ops/ and contrib/.
Operators activation_operators();
Operators attention_operators();
Operators bit_packing_operators();
Operators block_format_operators();
Operators contrib_attention_operators();
Operators contrib_diffusion_operators();
Operators contrib_expert_operators();
Operators contrib_fused_operators();
Operators contrib_linear_attention_operators();
Operators contrib_quantization_operators();
Operators contrib_weight_operators();
Operators control_flow_operators();
Operators convolution_operators();
Operators detection_operators();
Operators einsum_operators();
Operators elementwise_operators();
Operators generator_operators();
Operators indexing_operators();
Operators loss_operators();
Operators matrix_operators();
Operators modelopt_operators();
Operators ngram_operators();
Operators normalization_operators();
Operators plugin_operators();
Operators pooling_operators();
Operators quantization_operators();
Operators random_operators();
Operators recurrent_operators();
Operators reduction_operators();
Operators reshaping_operators();
Operators resize_operators();
Operators sampling_operators();
Operators selection_operators();
Operators sequence_operators();
Operators signal_operators();
Operators slicing_operators();

// These give null if there is none.
const Operator* find_operator(std::string_view op_type, std::string_view domain);
const Operator* find_operator(const onnx::Node& node);
const Operator* find_custom_operator(const onnx::Node& node);
const onnx::Function* find_function(const onnx::Model& model, const onnx::Node& node);

/// The first that is not left out.
std::string first_output(const onnx::Node& node);
/// For messages: the node's name in quotes or, if it has none, its output's.
std::string label_of(const onnx::Node& node);

/// A message that lists every unsupported operator that the model's outputs depend on.
std::string describe_unsupported_operators(const onnx::Model& model);

}  // namespace quench::importer
