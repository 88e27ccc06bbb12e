#include "cuda/codegen/attention/few_queries.h"

#include "cuda/codegen/index_lowering.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

using Kind = Instruction::Kind;

/// Whether each `count` consecutive batches have the same keys and values.
bool batches_share_keys(const Attention& attention, int count) {
  const std::optional<Expr> groups = exact_div(attention.batches, count);
  if (!groups) return false;
  constexpr int within = 63;
  const Expr batch = Expr::variable(0, *groups) * count + Expr::variable(within, count);
  bool is_shared = true;
  for (Function operand : {attention.k, attention.v}) {
    for (Instruction& step : operand.code) {
      for_each_expr(step,
                    [&](Expr& expr) { is_shared &= !substitute(expr, 0, batch).uses(within); });
    }
  }
  return is_shared;
}

/// The function, up to one of its instructions and without those that this does not need.
Function ending_at(const Function& function, int result) {
  std::vector<bool> is_needed(result + 1);
  is_needed.back() = true;
  for (int i = result; i >= 0; --i) {
    for (const int operand : function.code[i].operands) {
      if (is_needed[i]) is_needed[operand] = true;
    }
  }
  Function part = {function.shape};
  std::vector<int> renumbered;
  for (int i = 0; i <= result; ++i) {
    renumbered.push_back(static_cast<int>(part.code.size()));
    if (!is_needed[i]) continue;
    for (int& operand : part.code.emplace_back(function.code[i]).operands) {
      operand = renumbered[operand];
    }
  }
  return part;
}

Expr settled_keys_of(const Attention& attention, const Function& operand, int width) {
  const auto is_settled = [&](const Instruction& step) {
    if (step.kind != Kind::load) return true;
    const Buffer::Kind kind = attention.request.schedule.buffers[step.access.buffer].kind;
    return kind == Buffer::Kind::input || kind == Buffer::Kind::constant;
  };
  if (std::ranges::all_of(operand.code, is_settled)) return attention.keys;
  const Instruction& last = operand.code.back();
  if (last.kind != Kind::apply || !loaded_type(attention, operand, width)) return 0;
  // A concat takes its first part where `length - key - 1` is not negative.
  const Instruction& condition = operand.code[last.operands[0]];
  const Instruction& first_part = operand.code[last.operands[1]];
  if (condition.kind != Kind::within || condition.access.guard.size() != 1 ||
      first_part.kind != Kind::load || !is_settled(first_part)) {
    return 0;
  }
  const Expr length =
      condition.access.guard[0] + Expr::variable(Attention::row_axis, attention.keys) + 1;
  return length.has_variables() ? 0 : length;
}

}  // namespace

MaskedOperand split_mask(const Function& operand) {
  Function whole = operand;
  const auto add = [&](Instruction step) {
    whole.code.push_back(std::move(step));
    return static_cast<int>(whole.code.size()) - 1;
  };
  const std::vector<bool> by_column = varies_with(operand.code, Attention::column_axis);
  const auto hides = [&](const Instruction& step) {
    if (step.kind != Kind::apply || step.scalar != ScalarOp::select) return false;
    const Instruction& otherwise = operand.code[step.operands[2]];
    return !by_column[step.operands[0]] && otherwise.kind == Kind::constant &&
           to_double(otherwise.number) == 0;
  };
  const bool gathers = std::ranges::count(operand.code, Kind::bind, &Instruction::kind) > 0;
  int values = static_cast<int>(operand.code.size()) - 1;
  int is_kept = add({.kind = Kind::constant, .dtype = DType::boolean, .number = int64_t{1}});
  for (; !gathers && hides(operand.code[values]); values = operand.code[values].operands[1]) {
    is_kept = add({.kind = Kind::apply,
                   .dtype = DType::boolean,
                   .operands = {is_kept, operand.code[values].operands[0]},
                   .scalar = ScalarOp::bit_and});
  }
  return {gathers ? operand : ending_at(whole, values), ending_at(whole, is_kept)};
}

void add_mask(KernelWriter& writer, std::string_view name, const Function& is_kept) {
  writer.add_function(fmt::format("compute_{}", name), is_kept, Attention::column_axis, 1);
  writer.add_method(fmt::format("bool {}(index_t i0, index_t i1, bool exists)", name),
                    fmt::format("    bool result[1];\n"
                                "    compute_{}(i0, i1, 0, result, exists);\n"
                                "    return result[0];\n",
                                name));
}

std::optional<DType> loaded_type(const Attention& attention, const Function& operand, int width) {
  std::optional<DType> type;
  for (const Instruction& step : operand.code) {
    const auto uses_column = [](const Expr& condition) {
      return condition.uses(Attention::column_axis);
    };
    if (step.kind == Kind::load) {
      const DType stored = attention.request.schedule.buffers[step.access.buffer].dtype;
      if (!is_float(stored) || byte_size(stored) > 4 || type.value_or(stored) != stored ||
          widest_vector(step.access, Attention::column_axis, operand.shape.back(), width) !=
              width) {
        return std::nullopt;
      }
      type = stored;
    } else if (step.kind == Kind::within ? std::ranges::any_of(step.access.guard, uses_column)
                                         : step.kind != Kind::apply || !is_float(step.dtype) ||
                                               step.scalar != ScalarOp::select) {
      return std::nullopt;
    }
  }
  return type;
}

void add_chosen_address(KernelWriter& writer, std::string_view name, const Function& operand) {
  ScalarGraph graph;
  IndexLowering indices(graph, writer);
  for (int axis = 0; axis < 3; ++axis) indices.variable(fmt::format("i{}", axis), 1);
  std::vector<ScalarGraph::Id> addresses;
  std::vector<ScalarGraph::Id> conditions;
  for (const Instruction& step : operand.code) {
    if (step.kind == Kind::apply) {
      const std::vector<int>& at = step.operands;
      const auto choose = [&](const std::vector<ScalarGraph::Id>& values) {
        return graph.phrase("($ ? $ : $)", {conditions[at[0]], values[at[1]], values[at[2]]});
      };
      addresses.push_back(choose(addresses));
      conditions.push_back(choose(conditions));
      continue;
    }
    conditions.push_back(indices.holds(step.access.guard));
    addresses.push_back(step.kind == Kind::within
                            ? conditions.back()
                            : graph.phrase("(" + writer.pointer_to(step.access.buffer) + " + $)",
                                           {indices.index(step.access.offset)}));
  }
  Printer code(graph);
  code.line(fmt::format("inside = inside & {} & (i2 < {});", code.use(conditions.back()),
                        operand.shape.back().constant()));
  code.line(fmt::format("return {};", code.use(addresses.back())));
  writer.add_method(fmt::format("auto* {}(index_t i0, index_t i1, index_t i2, bool& inside)", name),
                    code.text());
}

Expr settled_keys(const Attention& attention, int width) {
  return min(settled_keys_of(attention, attention.k, width),
             settled_keys_of(attention, attention.v, width));
}

int shared_rows_of(const Attention& attention, int most) {
  if (!attention.queries.is_constant() || attention.queries.constant() < 1) return 1;
  const int64_t queries = attention.queries.constant();
  for (int rows = most; rows > 1; --rows) {
    if (queries % rows == 0) return rows;
    if (rows % queries == 0 && batches_share_keys(attention, static_cast<int>(rows / queries))) {
      return rows;
    }
  }
  return 1;
}

int64_t keys_with_room(const Attention& attention) {
  const int64_t keys = typical(attention.request, attention.keys);
  return std::max<int64_t>(std::min(keys + keys / 8, attention.keys.range().max), 1);
}

int largest_cluster(const Gpu& gpu) {
  // A whole H100 has room for twice the portable size, and a slice of one may not.
  constexpr int whole_chip = 114;
  if (!gpu.has_hopper_kernels()) return 1;
  return gpu.multiprocessors >= whole_chip ? 2 * portable_cluster : portable_cluster;
}

KernelTactic few_queries_tactic(const Attention& attention, KernelWriter& writer,
                                const DecodeBlock& block, int width, std::string_view kernel,
                                std::string name) {
  constexpr int piece_columns = 4;
  constexpr int piece_bytes = 32;
  const bool is_clustered =
      block.kv_splits > 1 && block.kv_splits <= largest_cluster(attention.request.gpu);
  const int pieces = block.rows * block.columns / piece_columns;
  const int inbox_offset =
      std::max(block.tile_bytes, block.rows * block.row_warps * (4 * block.columns + 16));
  writer.add_constant("threads", block.threads);
  writer.add_constant("block_rows", block.rows);
  writer.add_constant("block_columns", block.columns);
  writer.add_constant("row_warps", block.row_warps);
  writer.add_constant("kv_splits", block.kv_splits);
  writer.add_constant("inbox_offset", inbox_offset);
  writer.add_member(fmt::format("static constexpr bool is_clustered = {};", is_clustered));
  writer.add_constant("copies_k", attention.k_copy ? 1 : 0);
  writer.add_constant("copies_v", attention.v_copy ? 1 : 0);
  writer.add_function("q", attention.q, Attention::column_axis, width);
  writer.add_prefetch("prefetch_k", attention.k, Attention::column_axis, width);
  writer.add_prefetch("prefetch_v", attention.v, Attention::column_axis, width);
  writer.add_function("scale", attention.scale, Attention::column_axis, 1);
  writer.add_function("bias", attention.bias, Attention::column_axis, 1);
  writer.add_epilogue(attention.request.region.body, piece_columns, /*hoists_constants=*/false,
                      {attention.batches, attention.queries});

  const Expr row_blocks = ceil_div(attention.batches * attention.queries, block.rows);
  const int64_t column_blocks = divide_up(attention.value_columns, block.columns);
  Kernel first = writer.finish(fmt::format("{}<Problem>{{problem}}.run();", kernel), block.threads,
                               block.min_blocks);
  first.grid = {row_blocks * block.kv_splits, column_blocks, 1};
  first.shared_bytes = inbox_offset;
  first.is_reversible = true;
  if (is_clustered) {
    const auto share = static_cast<int>(divide_up(pieces, block.kv_splits));
    first.shared_bytes += (share * block.kv_splits + 1) * piece_bytes;
    first.cluster[0] = block.kv_splits;
  }
  KernelTactic tactic{std::move(name), {std::move(first)}};
  if (block.kv_splits > 1 && !is_clustered) {
    tactic.kernels.push_back(writer.finish("DecodeBlock<Problem>{problem}.merge_splits();",
                                           power_of_two_for(pieces, warp_size, 256)));
    tactic.kernels[1].grid = {row_blocks, column_blocks, 1};
    tactic.scratch_bytes = row_blocks * column_blocks * block.kv_splits * pieces * piece_bytes;
  }
  return tactic;
}

}  // namespace quench::cuda
