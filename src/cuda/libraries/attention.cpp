#include "cuda/libraries/attention.h"

#include <algorithm>
#include <array>
#include <functional>

#include "cuda/codegen/attention/uniform_bias.h"
#include "ir/scalar_op.h"
#include "schedule/canonical_region.h"

namespace quench::cuda {
namespace {

/// Whether it reads no memory, and is the same in every batch.
bool is_formula(const Function& function) {
  return !varies_with(function.code, 0).back() &&
         std::ranges::none_of(function.code, [](const Instruction& instruction) {
           return instruction.kind == Instruction::Kind::load ||
                  instruction.kind == Instruction::Kind::bind ||
                  instruction.kind == Instruction::Kind::parameter;
         });
}

/// Of a formula.
double value_at(const Function& function, int64_t query, int64_t key) {
  const std::array<int64_t, 3> index = {0, query, key};
  std::vector<Scalar> values;
  for (const Instruction& instruction : function.code) {
    Scalar value = instruction.number;
    if (instruction.kind == Instruction::Kind::index) value = instruction.expr.evaluate({}, index);
    if (instruction.kind == Instruction::Kind::within) {
      const auto holds = [&](const Expr& condition) { return condition.evaluate({}, index) >= 0; };
      value = int64_t{std::ranges::all_of(instruction.access.guard, holds) ? 1 : 0};
    }
    if (instruction.kind == Instruction::Kind::apply) {
      std::vector<Scalar> operands;
      for (const int operand : instruction.operands) operands.push_back(values[operand]);
      const DType from = function.code[instruction.operands.back()].dtype;
      value = apply_scalar(instruction.scalar, from, instruction.dtype, operands);
    }
    values.push_back(value);
  }
  return to_double(values.back());
}

/// Whether, for each query, the formula has one value that passes the test at all the keys that
/// `keys_of` gives. It is level between two keys at which all its monotone parts agree.
bool holds_at(const Function& function, const std::function<Range(int64_t query)>& keys_of,
              const std::function<bool(double)>& test) {
  const std::optional<std::vector<Function>> parts = monotone_parts(function);
  if (!parts || !is_formula(function)) return false;
  for (int64_t query = 0; query < function.shape[Attention::row_axis].constant(); ++query) {
    const Range keys = keys_of(query);
    const auto is_level = [&](const Function& part) {
      return value_at(part, query, keys.min) == value_at(part, query, keys.max);
    };
    if (keys.min <= keys.max &&
        !(test(value_at(function, query, keys.min)) && std::ranges::all_of(*parts, is_level))) {
      return false;
    }
  }
  return true;
}

int views_with(const Attention& attention, const Heads& heads) {
  const std::optional<Epilogue> epilogue =
      match_epilogue(attention.request.schedule.buffers, attention.request.region.body,
                     heads.dims(attention.queries, attention.value_columns));
  int count = epilogue ? 1 : 0;
  for (const Function* operand : {&attention.q, &attention.k, &attention.v}) {
    if (view_of_operand(attention, *operand, heads)) ++count;
  }
  return count;
}

}  // namespace

std::optional<LibraryAttention> match_attention(const Attention& attention) {
  const auto& task = std::get<AttentionTask>(attention.request.region.task);
  if (task.zeroes_nan_rows || task.k_copy || task.v_copy || !is_formula(attention.scale)) {
    return std::nullopt;
  }
  const double scale = value_at(attention.scale, 0, 0);
  const bool is_causal = attention.bias_kind != BiasKind::none;
  const int64_t last = attention.keys.constant() - 1;
  const auto seen = [&](int64_t query) {
    return Range{0, is_causal ? std::min(query, last) : last};
  };
  const auto hidden = [&](int64_t query) { return Range{seen(query).max + 1, last}; };
  const bool is_plain =
      scale > 0 && holds_at(attention.scale, seen, [&](double x) { return x == scale; }) &&
      holds_at(attention.bias, seen, [](double x) { return x == 0; }) &&
      holds_at(attention.bias, hidden, [](double x) { return x < op::Attention::masking_bias; });
  if (!is_plain) return std::nullopt;
  return LibraryAttention{static_cast<float>(scale), is_causal};
}

Heads heads_of(const Attention& attention) {
  constexpr int64_t most_heads = 256;
  const int64_t batches = attention.batches.constant();
  Heads best = {batches};
  int most_views = -1;
  for (int64_t heads = std::min(batches, most_heads); heads > 0; --heads) {
    for (int64_t group = 1; group <= heads && batches % heads == 0; ++group) {
      if (heads % group != 0) continue;
      const Heads division = {batches / heads, heads / group, group};
      const int views = views_with(attention, division);
      if (views > most_views) best = division;
      most_views = std::max(most_views, views);
    }
  }
  return best;
}

std::optional<View> view_of_operand(const Attention& attention, const Function& operand,
                                    const Heads& heads) {
  const std::optional<Access> load = as_load(operand);
  if (!load || !load->guard.empty()) return std::nullopt;
  const Shape batches = {heads.batch, heads.kv_heads, heads.group};
  const Index index = {flatten(variables_over(batches), batches),
                       Expr::variable(3, operand.shape[1]), Expr::variable(4, operand.shape[2])};
  const Expr offset = substitute(load->offset, index);
  Dims strides;
  for (int variable = 0; variable < 5; ++variable) {
    const std::optional<Expr> stride = stride_of(offset, variable);
    if (!stride || !stride->is_constant()) return std::nullopt;
    strides.push_back(stride->constant());
  }
  View view = {load->buffer,
               attention.request.schedule.buffers[load->buffer].dtype,
               offset.constant(),
               heads.dims(operand.shape[1], operand.shape[2].constant()),
               {strides[0], strides[2], strides[3], strides[4]}};
  if (heads.group == 1 || (strides[2] == 0 && &operand != &attention.q)) {
    view.dims[1] = heads.kv_heads;
    view.strides[1] = strides[1];
  } else if (heads.kv_heads > 1 && strides[1] != heads.group * strides[2]) {
    return std::nullopt;
  }
  return suits_attention(view, attention) ? std::optional(view) : std::nullopt;
}

bool suits_attention(const View& view, const Attention& attention) {
  constexpr int64_t aligned = 8;  // Halves.
  for (size_t axis = 0; axis < 3; ++axis) {
    const int64_t stride = view.strides[axis];
    if (view.dims[axis] > 1 && (stride <= 0 || stride % aligned != 0)) return false;
  }
  return view.is_adjacent(3) && view.offset % aligned == 0 &&
         view.dtype == operand_type(attention.math, 0) &&
         !belongs_to_caller(attention.request.schedule.buffers[view.buffer]);
}

}  // namespace quench::cuda
