#include "cuda/libraries/epilogue.h"

#include <algorithm>

namespace quench::cuda {
namespace {

using Kind = Instruction::Kind;

bool is_sum_type(DType dtype) { return dtype == DType::f32 || is_half(dtype); }

class Matcher {
 public:
  Matcher(const std::vector<Buffer>& buffers, const Body& body, const Dims& dims)
      : buffers_(buffers), body_(body), dims_(dims) {
    Shape shape = to_shape(dims);
    Index index = variables_over(shape);
    const Expr column = index.back();
    index.pop_back();
    shape.pop_back();
    row_and_column_ = {flatten(index, shape), column};
  }

  std::optional<Epilogue> match() {
    if (body_.stores.size() != 1) return std::nullopt;
    const Store& store = body_.stores.front();
    const std::optional<View> result = view_of(store.access);
    if (!result || store.per_row || store.combine) return std::nullopt;
    epilogue_.result = *result;
    if (!add_terms(strip_relu(store.value)) || products_ != 1) return std::nullopt;
    return epilogue_;
  }

 private:
  /// Looks through casts between floats: a library that leaves them out is only more exact.
  const Instruction& at(int value) const {
    const Instruction& instruction = body_.code[value];
    const bool rounds = applies(instruction, ScalarOp::cast) &&
                        is_sum_type(body_.code[instruction.operands[0]].dtype);
    return rounds ? at(instruction.operands[0]) : instruction;
  }

  static bool applies(const Instruction& instruction, ScalarOp op) {
    return instruction.kind == Kind::apply && instruction.scalar == op &&
           is_sum_type(instruction.dtype);
  }

  int strip_relu(int value) {
    const Instruction& instruction = at(value);
    if (!applies(instruction, ScalarOp::max)) return value;
    for (const int side : {0, 1}) {
      const Instruction& floor = at(instruction.operands[side]);
      if (floor.kind == Kind::constant && to_double(floor.number) == 0) {
        epilogue_.relu = true;
        return instruction.operands[1 - side];
      }
    }
    return value;
  }

  bool add_terms(int value) {
    const Instruction& term = at(value);
    if (applies(term, ScalarOp::add)) {
      return add_terms(term.operands[0]) && add_terms(term.operands[1]);
    }
    if (term.kind == Kind::result) return ++products_ == 1;
    if (term.kind != Kind::load || !is_sum_type(term.dtype)) return false;
    const std::optional<View> view = view_of(term.access);
    if (!view) return false;
    const bool same_for_each_row =
        std::all_of(view->strides.begin(), view->strides.end() - 1, std::logical_not());
    std::optional<View>& place =
        same_for_each_row && !epilogue_.bias ? epilogue_.bias : epilogue_.residual;
    return !std::exchange(place, view);
  }

  std::optional<View> view_of(const Access& access) const {
    constexpr uint64_t loop_variables = 1U << row_variable | 1U << column_variable;
    const DType dtype = buffers_[access.buffer].dtype;
    if (!access.guard.empty() || !is_sum_type(dtype) ||
        (access.offset.variable_mask() & ~loop_variables) != 0) {
      return std::nullopt;
    }
    const Expr offset = substitute(access.offset, row_and_column_);
    View view = {access.buffer, dtype, offset.constant(), dims_, {}};
    for (int axis = 0; axis < std::ssize(dims_); ++axis) {
      const std::optional<Expr> stride = stride_of(offset, axis);
      if (!stride || !stride->is_constant() || stride->constant() < 0) return std::nullopt;
      view.strides.push_back(stride->constant());
    }
    if (!view.is_adjacent(dims_.size() - 1)) return std::nullopt;
    return view;
  }

  const std::vector<Buffer>& buffers_;
  const Body& body_;
  const Dims& dims_;
  std::vector<Expr> row_and_column_;
  Epilogue epilogue_;
  int products_ = 0;
};

}  // namespace

View View::dense(int buffer, DType dtype, Dims dims) {
  Dims strides(dims.size());
  int64_t stride = 1;
  for (size_t axis = dims.size(); axis-- > 0; stride *= dims[axis]) {
    strides[axis] = dims[axis] == 1 ? 0 : stride;
  }
  return {buffer, dtype, 0, std::move(dims), std::move(strides)};
}

std::optional<Epilogue> match_epilogue(const std::vector<Buffer>& buffers, const Body& body,
                                       const Dims& dims) {
  return Matcher(buffers, body, dims).match();
}

}  // namespace quench::cuda
