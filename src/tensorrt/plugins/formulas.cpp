#include "tensorrt/plugins/formulas.h"

#include "tensorrt/layers/writer.h"

namespace quench::tensorrt {
namespace {

// The kinds of term, after those of DimensionOperation.
constexpr int64_t constant_term = 100;  ///< Its value.
constexpr int64_t input_term = 101;     ///< An input, and an axis of it.
constexpr int64_t measured_term = 102;  ///< The output that has the size, and the bound's term.

template <typename List>
const auto& operand_at(const List& list, int64_t position) {
  if (position < 0 || position >= std::ssize(list)) {
    fail("its output shapes use an expression that is null, or not from its IExprBuilder");
  }
  return list[position];
}

Expr combine_sizes(int64_t operation, const Expr& a, const Expr& b) {
  using enum nv::DimensionOperation;
  const auto divisor = [&] {
    if (b.is_constant() && b.constant() < 1) fail("its output shapes divide by {}", b.constant());
    return max(b, 1);
  };
  switch (static_cast<nv::DimensionOperation>(operation)) {
    case kSUM:
      return a + b;
    case kPROD:
      return a * b;
    case kMAX:
      return max(a, b);
    case kMIN:
      return min(a, b);
    case kSUB:
      return a - b;
    case kEQUAL:
      return 1 - less_than(a, b) - less_than(b, a);
    case kLESS:
      return less_than(a, b);
    case kFLOOR_DIV:
      return floor_div(a, divisor());
    case kCEIL_DIV:
      return ceil_div(a, divisor());
  }
  fail("{} is not a DimensionOperation", operation);
}

}  // namespace

std::vector<Sizes> ShapeFormulas::evaluate(std::span<const Sizes> inputs,
                                           const onnx::CustomCall::Measure& measure) const {
  Sizes values;
  for (size_t i = 0; i + 2 < terms.size(); i += 3) {
    const int64_t kind = terms[i];
    const int64_t a = terms[i + 1];
    const int64_t b = terms[i + 2];
    if (kind == constant_term) {
      values.emplace_back(a);
    } else if (kind == input_term) {
      values.push_back(operand_at(operand_at(inputs, a), b));
    } else if (kind == measured_term) {
      if (a < 0 || a >= std::ssize(outputs) || !outputs[a].empty()) {
        fail("its size tensor, output {}, must be one with no axes", a);
      }
      const Expr bound = operand_at(values, b);
      values.push_back(measure ? measure(a, bound) : bound);
    } else {
      values.push_back(combine_sizes(kind, operand_at(values, a), operand_at(values, b)));
    }
  }
  std::vector<Sizes> shapes;
  for (const Dims& output : outputs) {
    Sizes& shape = shapes.emplace_back();
    for (const int64_t term : output) shape.push_back(operand_at(values, term));
  }
  return shapes;
}

std::vector<Dims> ShapeFormulas::evaluate(std::span<const Dims> inputs) const {
  std::vector<Sizes> symbolic;
  int symbols = 0;
  for (const Dims& input : inputs) {
    Sizes& shape = symbolic.emplace_back();
    for (const int64_t size : input) {
      shape.push_back(size < 0 ? Expr::symbol(symbols++, {0, INT32_MAX}, 1) : Expr(size));
    }
  }
  std::vector<Dims> shapes;
  for (const Sizes& output : evaluate(symbolic, {})) {
    Dims& shape = shapes.emplace_back();
    for (const Expr& size : output) shape.push_back(size.is_constant() ? size.constant() : -1);
  }
  return shapes;
}

Attributes ShapeFormulas::save() const {
  Attributes saved = {attribute("shape_terms", terms)};
  for (size_t i = 0; i < outputs.size(); ++i) {
    saved.push_back(attribute(fmt::format("shape{}", i), outputs[i]));
  }
  return saved;
}

ShapeFormulas ShapeFormulas::restore(const Attributes& saved) {
  ShapeFormulas formulas = {attribute_named(saved, "shape_terms").integers};
  while (true) {
    const onnx::Attribute& next =
        attribute_named(saved, fmt::format("shape{}", formulas.outputs.size()));
    if (next.name.empty()) return formulas;
    formulas.outputs.push_back(next.integers);
  }
}

FormulaRecorder::FormulaRecorder(std::span<const Dims> inputs) {
  for (const Dims& shape : inputs) {
    nv::DimsExprs sizes = {to_nv(shape).nbDims, {}};
    for (int axis = 0; axis < sizes.nbDims; ++axis) {
      sizes.d[axis] =
          shape[axis] < 0 ? &add(input_term, std::ssize(inputs_), axis) : constant(shape[axis]);
    }
    inputs_.push_back(sizes);
  }
}

FormulaRecorder::Recorded& FormulaRecorder::add(int64_t kind, int64_t a, int64_t b) {
  formulas_.terms.insert(formulas_.terms.end(), {kind, a, b});
  return recorded_.emplace_back();
}

int64_t FormulaRecorder::position_of(const nv::IDimensionExpr* term) const {
  for (int64_t i = std::ssize(recorded_); i-- > 0;) {
    if (&recorded_[i] == term) return i;
  }
  return -1;
}

const nv::IDimensionExpr* FormulaRecorder::constant(int64_t value) noexcept {
  Recorded& term = add(constant_term, value, 0);
  term.value = value;
  return &term;
}

const nv::IDimensionExpr* FormulaRecorder::operation(nv::DimensionOperation op,
                                                     const nv::IDimensionExpr& first,
                                                     const nv::IDimensionExpr& second) noexcept {
  const int64_t a = position_of(&first);
  const int64_t b = position_of(&second);
  Recorded& term = add(static_cast<int64_t>(op), a, b);
  if (a < 0 || b < 0 || !recorded_[a].value || !recorded_[b].value) return &term;
  try {
    term.value = combine_sizes(static_cast<int64_t>(op), *recorded_[a].value, *recorded_[b].value)
                     .constant();
  } catch (const Error&) {
    term.value.reset();  // Evaluating the formulas gives the error again.
  }
  return &term;
}

const nv::IDimensionExpr* FormulaRecorder::declareSizeTensor(
    int32_t output, const nv::IDimensionExpr& /*opt*/, const nv::IDimensionExpr& upper) noexcept {
  Recorded& term = add(measured_term, output, position_of(&upper));
  term.is_measured = true;
  return &term;
}

ShapeFormulas FormulaRecorder::finish(std::span<const nv::DimsExprs> outputs) {
  for (const nv::DimsExprs& output : outputs) {
    if (output.nbDims < 0 || output.nbDims > nv::Dims64::MAX_DIMS) {
      fail("it gives an output {} axes, which must be from 0 to 8", output.nbDims);
    }
    Dims& axes = formulas_.outputs.emplace_back();
    for (int axis = 0; axis < output.nbDims; ++axis) axes.push_back(position_of(output.d[axis]));
  }
  return std::move(formulas_);
}

}  // namespace quench::tensorrt
