#include "cuda/codegen/attention/attention.h"

#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

Function with_one_batch_axis(Function function) {
  const Shape& shape = function.shape;
  const Shape batch(shape.begin(), shape.end() - 2);
  const Shape joined = {product(batch), shape[batch.size()], shape.back()};
  const Index variables = variables_over(joined);
  Index values = unflatten(variables[0], batch);
  values.insert(values.end(), variables.begin() + 1, variables.end());

  int next_variable = 3;
  for (Instruction& instruction : function.code) {
    for_each_expr(instruction, [&](Expr& expr) { expr = join_digits(substitute(expr, values)); });
    if (instruction.kind != Instruction::Kind::bind) continue;
    values.resize(std::max<size_t>(values.size(), instruction.variable + 1));
    values[instruction.variable] = Expr::variable(next_variable, instruction.expr);
    instruction.variable = next_variable++;
  }
  function.shape = joined;
  return function;
}

const AttentionTask& attention_task_of(const TacticRequest& request) {
  return std::get<AttentionTask>(request.region.task);
}

}  // namespace

Attention::Attention(const TacticRequest& request)
    : request(request),
      q(with_one_batch_axis(attention_task_of(request).q)),
      k(with_one_batch_axis(attention_task_of(request).k)),
      v(with_one_batch_axis(attention_task_of(request).v)),
      scale(with_one_batch_axis(attention_task_of(request).scale)),
      bias(with_one_batch_axis(attention_task_of(request).bias)),
      math(attention_task_of(request).math),
      batches(q.shape[0]),
      queries(q.shape[row_axis]),
      keys(k.shape[row_axis]),
      key_columns(static_cast<int>(k.shape[column_axis].constant())),
      value_columns(static_cast<int>(v.shape[column_axis].constant())) {}

KernelWriter Attention::writer() const {
  KernelWriter writer(request.schedule, request.region);
  writer.add_constant("key_columns", key_columns);
  writer.add_constant("value_columns", value_columns);
  writer.add_member(fmt::format("static constexpr bool zeroes_nan_rows = {};",
                                attention_task_of(request).zeroes_nan_rows));
  writer.add_size("batches", batches);
  writer.add_size("queries", queries);
  writer.add_size("keys", keys);
  return writer;
}

bool Attention::is_transposed(const Function& operand) const {
  const auto load = std::ranges::find(operand.code, Instruction::Kind::load, &Instruction::kind);
  return load != operand.code.end() && stride_of(load->access.offset, row_axis) == Expr(1) &&
         load->access.offset.uses(column_axis);
}

std::vector<KernelTactic> attention_tactics(const TacticRequest& request) {
  const Attention attention(request);
  const int64_t queries = typical(request, attention.queries);
  const int64_t keys = typical(request, attention.keys);
  // A tile has at least 16 queries and 16 keys, however few of them are real.
  const bool fills_tiles = queries * std::min<int64_t>(keys, 16) > 128;

  std::vector<KernelTactic> tiles;
  if (fills_tiles || (queries > 1 && keys > 16)) tiles = flash_attention_tactics(attention);
  if (fills_tiles && !tiles.empty()) return tiles;
  std::vector<KernelTactic> tactics = decode_attention_tactics(attention);
  if (!tiles.empty()) tactics.push_back(std::move(tiles[0]));
  return tactics;
}

}  // namespace quench::cuda
