#include "cuda/codegen/attention/attention.h"

#include "cuda/codegen/attention/uniform_bias.h"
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

std::optional<Access> with_one_batch_axis(const std::optional<Access>& access, const Shape& shape) {
  if (!access) return std::nullopt;
  const Function load = {shape, {{.kind = Instruction::Kind::load, .access = *access}}};
  return with_one_batch_axis(load).code[0].access;
}

const AttentionTask& attention_task_of(const TacticRequest& request) {
  return std::get<AttentionTask>(request.region.task);
}

bool varies(const Function& function, int axis) { return varies_with(function.code, axis).back(); }

bool loads(const Function& function) {
  return std::ranges::count(function.code, Instruction::Kind::load, &Instruction::kind) > 0;
}

bool may_be_zero(const Function& function) {
  const Instruction& last = function.code.back();
  if (last.kind == Instruction::Kind::parameter) return false;
  return last.kind != Instruction::Kind::constant || to_double(last.number) == 0;
}

BiasKind bias_kind_of(const Attention& attention) {
  if (attention.scale_varies_by_key()) return BiasKind::by_score;
  if (varies(attention.bias, Attention::row_axis)) {
    return monotone_parts(attention.bias) ? BiasKind::by_position : BiasKind::by_score;
  }
  const Instruction& last = attention.bias.code.back();
  const bool is_zero = last.kind == Instruction::Kind::constant && to_double(last.number) == 0;
  return is_zero ? BiasKind::none : BiasKind::by_key;
}

std::vector<KernelTactic> few_queries_tactics(const Attention& attention) {
  // With fewer keys, most of a warp's tile and of a block's warps would be idle.
  constexpr int64_t many_keys = 48;
  std::vector<KernelTactic> tactics;
  if (typical(attention.request, attention.keys) >= many_keys) {
    tactics = stream_attention_tactics(attention);
  }
  std::ranges::move(decode_attention_tactics(attention), std::back_inserter(tactics));
  return tactics;
}

}  // namespace

Attention::Attention(const TacticRequest& request)
    : request(request),
      q(with_one_batch_axis(attention_task_of(request).q)),
      k(with_one_batch_axis(attention_task_of(request).k)),
      v(with_one_batch_axis(attention_task_of(request).v)),
      scale(with_one_batch_axis(attention_task_of(request).scale)),
      bias(with_one_batch_axis(attention_task_of(request).bias)),
      k_copy(with_one_batch_axis(attention_task_of(request).k_copy,
                                 attention_task_of(request).k.shape)),
      v_copy(with_one_batch_axis(attention_task_of(request).v_copy,
                                 attention_task_of(request).v.shape)),
      math(attention_task_of(request).math),
      batches(q.shape[0]),
      queries(q.shape[row_axis]),
      keys(k.shape[row_axis]),
      key_columns(static_cast<int>(k.shape[column_axis].constant())),
      value_columns(static_cast<int>(v.shape[column_axis].constant())),
      bias_kind(bias_kind_of(*this)) {}

bool Attention::scale_varies_by_key() const { return varies(scale, column_axis); }

void Attention::add_bias_facts(KernelWriter& writer) const {
  constexpr std::array kinds = {"none", "by_key", "by_position", "by_score"};
  writer.add_member(fmt::format("static constexpr Bias bias_kind = Bias::{};",
                                kinds.at(static_cast<size_t>(bias_kind))));
  const auto add_fact = [&](std::string_view name, bool holds) {
    writer.add_member(fmt::format("static constexpr bool {} = {};", name, holds));
  };
  add_fact("bias_loads", loads(bias));
  add_fact("scale_varies_by_key", scale_varies_by_key());
  add_fact("scale_masks", may_be_zero(scale));
  // Blocks of unequal work start in order of size, if all keys fit in the cache together.
  const int64_t elements = typical(request, batches * keys) * (key_columns + value_columns);
  add_fact("interleaves_batches", bias_kind == BiasKind::by_position &&
                                      byte_size(operand_type(math, 0), elements) <= 24 << 20);
  if (bias_kind == BiasKind::by_position) {
    add_uniformity_test(writer, monotone_parts(bias).value_or(std::vector<Function>()));
  }
}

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
  if (attention.k_copy || attention.v_copy) return few_queries_tactics(attention);
  const int64_t queries = typical(request, attention.queries);
  const int64_t keys = typical(request, attention.keys);
  // A tile has at least 16 queries and 16 keys, however few of them are real.
  const bool fills_tiles = queries * std::min<int64_t>(keys, 16) > 128;

  std::vector<KernelTactic> tiles;
  if (fills_tiles || (queries > 1 && keys > 16)) tiles = flash_attention_tactics(attention);
  if (fills_tiles && queries > 32 && keys > 16) {
    std::vector<KernelTactic> pipelined = pipelined_attention_tactics(attention);
    // Only with little work do the others win, as they start sooner.
    const bool is_large = typical(request, attention.batches) * queries * keys >=
                          int64_t{request.gpu.multiprocessors} * 16384;
    if (is_large && !pipelined.empty()) tiles.resize(std::min<size_t>(tiles.size(), 1));
    if (!is_large && request.effort < 4) pipelined.resize(std::min<size_t>(pipelined.size(), 2));
    tiles.insert(is_large ? tiles.begin() : tiles.end(), pipelined.begin(), pipelined.end());
  }
  if (fills_tiles && !tiles.empty()) return tiles;
  std::vector<KernelTactic> tactics = few_queries_tactics(attention);
  if (!tiles.empty()) tactics.push_back(std::move(tiles[0]));
  return tactics;
}

}  // namespace quench::cuda
