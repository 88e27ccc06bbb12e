#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "onnx/custom_operators.h"
#include "tensorrt/plugins/fields.h"

namespace quench::tensorrt {

using Sizes = std::vector<Expr>;

/// How a plugin's output shapes follow from its inputs'. A plan keeps this, because a plugin that
/// is deserialized need not be able to say.
struct ShapeFormulas {
  Dims terms;                 ///< Three numbers each: what it does, and two operands.
  std::vector<Dims> outputs;  ///< The term for each axis.

  /// Without `measure`, a size that data decides is its upper bound. Throws Error.
  std::vector<Sizes> evaluate(std::span<const Sizes> inputs,
                              const onnx::CustomCall::Measure& measure = {}) const;
  /// -1 stands for any size, in both.
  std::vector<Dims> evaluate(std::span<const Dims> inputs) const;

  Attributes save() const;
  static ShapeFormulas restore(const Attributes& saved);
};

/// Writes down what a plugin asks of its IExprBuilder.
class FormulaRecorder final : public nv::IExprBuilder {
 public:
  explicit FormulaRecorder(std::span<const Dims> inputs);
  const std::vector<nv::DimsExprs>& inputs() const { return inputs_; }
  /// Throws Error if the plugin has asked for anything invalid.
  ShapeFormulas finish(std::span<const nv::DimsExprs> outputs);

  const nv::IDimensionExpr* constant(int64_t value) noexcept override;
  const nv::IDimensionExpr* operation(nv::DimensionOperation op, const nv::IDimensionExpr& first,
                                      const nv::IDimensionExpr& second) noexcept override;
  const nv::IDimensionExpr* declareSizeTensor(int32_t output, const nv::IDimensionExpr& opt,
                                              const nv::IDimensionExpr& upper) noexcept override;

 private:
  struct Recorded final : nv::IDimensionExpr {
    bool isConstant() const noexcept override { return value.has_value(); }
    bool isSizeTensor() const noexcept override { return is_measured; }
    int64_t getConstantValue64() const noexcept override { return value.value_or(INT32_MIN); }

    std::optional<int64_t> value;
    bool is_measured = false;
  };

  Recorded& add(int64_t kind, int64_t a, int64_t b);
  /// -1 for what this has not made.
  int64_t position_of(const nv::IDimensionExpr* term) const;

  ShapeFormulas formulas_;
  std::deque<Recorded> recorded_;
  std::vector<nv::DimsExprs> inputs_;
};

}  // namespace quench::tensorrt
