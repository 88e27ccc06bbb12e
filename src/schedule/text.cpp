// A schedule as text, for dumps and for test failures.

#include <fmt/format.h>

#include <array>

#include "ir/nms.h"
#include "schedule/schedule.h"

namespace quench {
namespace {

std::string text_of(const Access& access) {
  const std::string guard = access.guard.empty() ? "" : " if 0 <= " + to_string(access.guard);
  return fmt::format("b{}[{}]{}", access.buffer, access.offset, guard);
}

std::string text_of(const Instruction& step) {
  std::string operands;
  for (const int operand : step.operands) operands += fmt::format(" %{}", operand);
  switch (step.kind) {
    case Instruction::Kind::constant:
      return std::visit([](auto number) { return fmt::format("{}", number); }, step.number);
    case Instruction::Kind::parameter:
      return fmt::format("parameter {}", to_integer(step.number));
    case Instruction::Kind::index:
      return to_string(step.expr);
    case Instruction::Kind::within:
      return "0 <= " + to_string(step.access.guard);
    case Instruction::Kind::load:
      return text_of(step.access);
    case Instruction::Kind::apply:
      return fmt::format("{}{}{}", op_name(step.scalar), operands, step.exact ? " exactly" : "");
    case Instruction::Kind::bind:
      return fmt::format("bind i{} < {} to{}", step.variable, step.expr, operands);
    case Instruction::Kind::reduce:
      return fmt::format("reduce {}{}", op_name(step.combine), operands);
    case Instruction::Kind::partner:
      return "partner" + operands;
    case Instruction::Kind::moment:
      return fmt::format("moment {}", to_integer(step.number));
    default:
      return "result";
  }
}

std::string text_of(const std::vector<Instruction>& code, std::string_view indent) {
  std::string text;
  for (size_t i = 0; i < code.size(); ++i) {
    text += fmt::format("{}%{}: {} = {}\n", indent, i, dtype_name(code[i].dtype), text_of(code[i]));
  }
  return text;
}

std::string line(std::string_view name, const Function& function) {
  return fmt::format("  {}{}:\n{}", name, to_string(function.shape),
                     text_of(function.code, "    "));
}

std::string line(std::string_view name, const Strided& operand) {
  return fmt::format("  {}{}: {}\n", name, to_string(operand.shape), text_of(access_of(operand)));
}

std::string line(Math math) {
  constexpr std::array names = {"f32", "tf32", "f16", "bf16", "i8", "u8", "e4m3"};
  return fmt::format("  math: {}\n", names.at(static_cast<size_t>(math)));
}

std::string text_of(const RowSums& sums) {
  return fmt::format("b{}, {} slots", sums.buffer, sums.slots);
}

struct TaskText {
  std::string operator()(std::monostate /*none*/) const { return {}; }
  std::string operator()(const MatMulTask& task) const {
    std::string text = line(task.math) + line("a", task.a) + line("b", task.b);
    if (const auto& packed = task.packed) {
      text += fmt::format("  packed: {}; buffers {}, {}, {}, {}\n", to_string(packed->format),
                          packed->scales, packed->factors, packed->zeros.value_or(-1),
                          packed->gains.value_or(-1));
    }
    if (task.sums_of_a) text += fmt::format("  moments from {}\n", text_of(*task.sums_of_a));
    return text;
  }
  std::string operator()(const ConvTask& task) const {
    return line(task.math) + line("x", task.x) + line("w", task.w) +
           fmt::format("  gives {} with strides {}, dilations {}, pads {}, groups {}{}\n",
                       to_string(task.result), to_string(to_shape(task.conv.strides)),
                       to_string(to_shape(task.conv.dilations)), to_string(task.conv.pads),
                       task.conv.groups, task.may_round_result ? "" : ", unrounded");
  }
  std::string operator()(const AttentionTask& task) const {
    return line(task.math) + line("q", task.q) + line("k", task.k) + line("v", task.v) +
           line("scale", task.scale) + line("bias", task.bias) +
           (task.k_copy ? fmt::format("  copies k to {}\n", text_of(*task.k_copy)) : "") +
           (task.v_copy ? fmt::format("  copies v to {}\n", text_of(*task.v_copy)) : "") +
           (task.zeroes_nan_rows ? "  zeroes NaN rows\n" : "");
  }
  std::string operator()(const ScanTask& task) const {
    return line(op_name(task.combine), task.operand);
  }
  std::string operator()(const SortTask& task) const {
    return line(task.descending ? "descending" : "ascending", task.operand);
  }
  std::string operator()(const NmsTask& task) const {
    return fmt::format("  {} classes={}\n", to_string(task.rule), task.classes) +
           line("scores", task.scores) + line("boxes", task.boxes);
  }
};

}  // namespace

std::string to_string(const Region& region) {
  const Body& body = region.body;
  std::string text = fmt::format("{} {} x {}{}\n", region.kind, body.rows, body.columns,
                                 region.wide_indices ? ", 64-bit indices" : "");
  text += std::visit(TaskText{}, region.task) + text_of(body.code, "  ");
  for (const Store& store : body.stores) {
    text += fmt::format("  {} {}= %{}{}\n", text_of(store.access),
                        store.combine ? op_name(*store.combine) : "", store.value,
                        store.per_row ? " for each row" : "");
  }
  if (body.row_sums) {
    text += fmt::format("  row sums of %{} to {}\n", body.summed, text_of(*body.row_sums));
  }
  if (const std::optional<ColumnSums>& sums = body.column_sums) {
    text += fmt::format("  column sums of %{} over {} rows to b{}, {} slots\n", body.summed,
                        sums->image_rows, sums->buffer, sums->slots);
  }
  if (const std::optional<Prologue>& prologue = region.prologue) {
    text += fmt::format("first, for images {} apart, {}", prologue->image_pitch,
                        to_string(Region{.body = prologue->body, .kind = "pointwise"}));
  }
  if (const std::optional<NextProduct>& next = region.next) {
    text +=
        fmt::format("then, from store {}{}, {}", next->store, next->is_stored ? "" : " alone",
                    to_string(Region{.task = next->task, .body = next->body, .kind = "matmul"}));
  }
  return text;
}

std::string to_string(const Schedule& schedule) {
  constexpr std::array kinds = {"input", "output", "constant", "temporary"};
  std::string text;
  for (size_t i = 0; i < schedule.buffers.size(); ++i) {
    const Buffer& buffer = schedule.buffers[i];
    text += fmt::format("b{}: {} {}[{}]{}\n", i, kinds.at(static_cast<size_t>(buffer.kind)),
                        dtype_name(buffer.dtype), buffer.size,
                        buffer.alias ? fmt::format(", the memory of b{}", *buffer.alias) : "");
  }
  for (size_t i = 0; i < schedule.regions.size(); ++i) {
    const Region& region = schedule.regions[i];
    text += fmt::format("\nregion {}, after [{}]: {}", i, fmt::join(region.after, ","),
                        to_string(region));
  }
  return text;
}

}  // namespace quench
