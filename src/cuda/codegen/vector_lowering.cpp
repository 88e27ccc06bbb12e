#include "cuda/codegen/vector_lowering.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "cuda/codegen/activations.h"
#include "cuda/codegen/sizing.h"
#include "cuda/codegen/spelling.h"

namespace quench::cuda {
namespace {

using Id = ScalarGraph::Id;
using Kind = Instruction::Kind;

bool is_narrow_float(DType dtype) { return is_half(dtype) || dtype == DType::f8e4m3fn; }

DType computed_as(DType dtype) { return is_narrow_float(dtype) ? DType::f32 : dtype; }

Index values_of(const ElementIndex& element) {
  Index values;
  for (const Coordinate& coordinate : element) values.push_back(coordinate.value);
  return values;
}

/// Contiguous elements that move as one access.
struct Piece {
  int64_t first = 0;
  int width = 1;
};

/// Covers the wanted elements among `width` from `first` with aligned pieces. Those of up to
/// `loose_width` elements may include others.
void cover(const std::multimap<int64_t, int>& wanted, int64_t first, int width, int64_t loose_width,
           std::vector<Piece>& pieces) {
  const int64_t middle = first + width / 2;
  int count = 0;
  for (int i = 0; i < width; ++i) count += wanted.contains(first + i) ? 1 : 0;
  if (count == 0) return;
  const bool spans_both_halves = wanted.lower_bound(first)->first < middle &&
                                 wanted.lower_bound(middle) != wanted.lower_bound(first + width);
  if (count == width || (spans_both_halves && width <= loose_width)) {
    pieces.push_back({first, width});
  } else {
    cover(wanted, first, width / 2, loose_width, pieces);
    cover(wanted, middle, width / 2, loose_width, pieces);
  }
}

std::vector<Piece> pieces_of(const std::multimap<int64_t, int>& wanted, const Expr& base,
                             DType dtype, int64_t loose_width) {
  const int64_t most = widest_access / static_cast<int64_t>(byte_size(dtype));
  const auto width = static_cast<int>(std::gcd(most, term_divisor(base)));
  std::vector<Piece> pieces;
  for (auto next = wanted.begin(); next != wanted.end();) {
    const int64_t first = next->first - mod(next->first, width).constant();
    cover(wanted, first, width, loose_width, pieces);
    next = wanted.lower_bound(first + width);
  }
  return pieces;
}

/// Whether a value of the first type, in a buffer of the second, is a quantized value.
bool is_quantized(DType value, DType buffer) {
  return value == DType::f32 && (buffer == DType::i8 || buffer == DType::u8);
}

/// Storing a quantized value rounds and clamps, so the last steps that do the same are not needed.
int before_quantizing(const std::vector<Instruction>& code, int value, DType buffer) {
  const double low = buffer == DType::i8 ? -128 : 0;
  for (;; value = code[value].operands[0]) {
    const Instruction& step = code[value];
    if (step.kind != Kind::apply) return value;
    const Instruction& last = code[step.operands.back()];
    const auto clamps = [&](ScalarOp op, double limit) {
      return step.scalar == op && last.kind == Kind::constant && to_double(last.number) == limit;
    };
    const bool is_implied = step.scalar == ScalarOp::round || clamps(ScalarOp::max, low) ||
                            clamps(ScalarOp::min, low + 255);
    if (!is_implied) return value;
  }
}

/// Storing a narrow float rounds, so a last step that rounds in the same way is not needed.
int before_rounding(const std::vector<Instruction>& code, int value, DType buffer) {
  const Instruction& last = code[value];
  const bool rounds_alike = buffer == DType::f8e4m3fn ? last.scalar == ScalarOp::round_e4m3
                                                      : last.scalar == ScalarOp::cast &&
                                                            last.dtype == buffer && is_half(buffer);
  return last.kind == Kind::apply && rounds_alike ? last.operands[0] : value;
}

/// What a store has to be given.
int stored_value(const Body& body, const Store& store, DType buffer) {
  if (store.combine) return store.value;
  return is_quantized(body.code[store.value].dtype, buffer)
             ? before_quantizing(body.code, store.value, buffer)
             : before_rounding(body.code, store.value, buffer);
}

bool applies_any(const Instruction& instruction, std::initializer_list<ScalarOp> ops) {
  return instruction.kind == Kind::apply && std::ranges::count(ops, instruction.scalar) != 0;
}

/// Whether the operation can turn an error in the last place into a large one, or into NaN.
bool magnifies_errors(const Instruction& instruction) {
  using enum ScalarOp;
  return (instruction.kind == Kind::apply && !is_float(instruction.dtype)) ||
         applies_any(instruction, {floor, ceil, round, round_e4m3, rem, sqrt, log, log1p, pow, sin,
                                   cos, tan, asin, acos, acosh, atanh});
}

bool divides_by_root(const std::vector<Instruction>& code, const Instruction& step) {
  if (!applies_any(step, {ScalarOp::div}) || step.exact || step.dtype != DType::f32) return false;
  const Instruction& divisor = code[step.operands[1]];
  return applies_any(divisor, {ScalarOp::sqrt}) && !divisor.exact;
}

/// The divisor of an exact division, if it is a constant that exact::div_by takes.
std::optional<int> whole_divisor(const std::vector<Instruction>& code, const Instruction& step) {
  if (!applies_any(step, {ScalarOp::div}) || !step.exact || computed_as(step.dtype) != DType::f32) {
    return std::nullopt;
  }
  const Instruction& divisor = code[step.operands[1]];
  const double number = divisor.kind == Kind::constant ? to_double(divisor.number) : 0;
  if (number != std::floor(number) || number < 1 || number > 0x1p20) return std::nullopt;
  return static_cast<int>(number);
}

/// The instructions whose errors in the last places vanish when results are rounded to half, or to
/// the codes of a product.
std::vector<bool> coarse_instructions(const Body& body, const Schedule& schedule) {
  std::vector<bool> coarse(body.code.size(), true);
  std::vector<bool> quantizes(body.code.size());
  for (const Store& store : body.stores) {
    const DType dtype = schedule.buffers[store.access.buffer].dtype;
    if (is_half(dtype)) continue;
    const int source = stored_value(body, store, dtype);
    coarse[store.value] = coarse[store.value] && source != store.value && !body.code[source].exact;
    for (int i = store.value; i != source; i = body.code[i].operands[0]) quantizes[i] = true;
  }
  for (size_t i = body.code.size(); i-- > 0;) {
    if (coarse[i] && (quantizes[i] || !magnifies_errors(body.code[i]))) continue;
    for (const int operand : body.code[i].operands) coarse[operand] = false;
  }
  // The coarse tanh and erf have few digits near 0, which only a sum such as GELU's 1 + erf hides.
  const auto keep_digits = [&](int value) {
    if (applies_any(body.code[value], {ScalarOp::tanh, ScalarOp::erf})) coarse[value] = false;
  };
  const auto is_constant = [&](int value) { return body.code[value].kind == Kind::constant; };
  for (const Store& store : body.stores) keep_digits(store.value);
  for (const Instruction& user : body.code) {
    if (applies_any(user, {ScalarOp::add}) && std::ranges::any_of(user.operands, is_constant))
      continue;
    std::ranges::for_each(user.operands, keep_digits);
  }
  return coarse;
}

}  // namespace

Coordinate bounded(const Expr& value, const Expr& extent) {
  Coordinate coordinate{value};
  add_condition(coordinate.exists, extent - 1 - value);
  return coordinate;
}

VectorLowering::Expansion VectorLowering::Expansion::subset(const std::vector<int>& chosen) const {
  Expansion part{.values = std::vector<std::vector<Id>>(values.size())};
  for (const int element : chosen) {
    part.elements.push_back(elements[element]);
    for (size_t i = 0; i < values.size(); ++i) part.values[i].push_back(values[i][element]);
  }
  return part;
}

VectorLowering::VectorLowering(KernelWriter& writer, bool pin_constants)
    : writer_(writer),
      pin_constants_(pin_constants),
      indices_(graph_, writer),
      enabled_(indices_.truth(true)) {}

VectorLowering::Expansion VectorLowering::expand(const Function& function,
                                                 std::vector<ElementIndex> elements,
                                                 const Provider& provider) {
  return expand(function.code, std::move(elements), provider,
                std::vector<bool>(function.code.size()));
}

VectorLowering::Expansion VectorLowering::expand(const Body& body,
                                                 std::vector<ElementIndex> elements,
                                                 const Provider& provider) {
  return expand(body.code, std::move(elements), provider,
                coarse_instructions(body, writer_.schedule()));
}

VectorLowering::Expansion VectorLowering::expand(const std::vector<Instruction>& code,
                                                 std::vector<ElementIndex> elements,
                                                 const Provider& provider,
                                                 const std::vector<bool>& coarse) {
  std::vector<std::vector<Id>> values;
  const auto value_at = [&](int i, int element) -> Id {
    const Instruction& instruction = code[i];
    std::vector<Id> operands;
    for (const int operand : instruction.operands) operands.push_back(values[operand][element]);
    const DType from = operands.empty() ? DType::f32 : code[instruction.operands.back()].dtype;
    switch (instruction.kind) {
      case Kind::constant:
        return graph_.leaf(literal(instruction.number, instruction.dtype));
      case Kind::parameter:
        return graph_.leaf(
            writer_.parameter_name(static_cast<int>(to_integer(instruction.number))));
      case Kind::index:
        return indices_.wide_index(substitute(instruction.expr, values_of(elements[element])));
      case Kind::within:
        return indices_.holds(substitute(instruction.access.guard, values_of(elements[element])));
      case Kind::apply:
        if (const auto activation = activation_at(code, i, coarse[i])) {
          return graph_.value("float", activation->pattern, {values[activation->operand][element]});
        }
        if (coarse[i] && divides_by_root(code, instruction)) {
          const int square = code[instruction.operands[1]].operands[0];
          return graph_.value("float", "$ * approximate_rsqrt($)",
                              {operands[0], values[square][element]});
        }
        if (const auto divisor = whole_divisor(code, instruction)) {
          return graph_.value("float", fmt::format("exact::div_by<{}>($)", *divisor),
                              {operands[0]});
        }
        return apply(instruction.scalar, from, instruction.dtype, operands,
                     instruction.exact ? Accuracy::exact
                     : coarse[i]       ? Accuracy::coarse
                                       : Accuracy::usual);
      case Kind::partner:
        return values[instruction.operands[0]][element ^ 1];
      case Kind::bind:
        elements[element].resize(
            std::max<size_t>(elements[element].size(), instruction.variable + 1));
        elements[element][instruction.variable] = bind(instruction, operands[0], from);
        return operands[0];
      default:
        return provider(i, element);
    }
  };
  for (int i = 0; i < std::ssize(code); ++i) {
    std::vector<Id> here;
    if (code[i].kind == Kind::load) {
      here = read(code[i], elements);
    } else {
      for (int element = 0; element < std::ssize(elements); ++element)
        here.push_back(value_at(i, element));
    }
    values.push_back(std::move(here));
  }
  return {std::move(elements), std::move(values)};
}

std::vector<Id> VectorLowering::write(const Body& body, const Store& store,
                                      const Expansion& expansion) {
  const DType dtype = writer_.schedule().buffers[store.access.buffer].dtype;
  const bool stores_quantized = !store.combine && is_quantized(body.code[store.value].dtype, dtype);
  if (stores_quantized) writer_.include("quantized.cuh");
  const int source = stored_value(body, store, dtype);
  const auto value_at = [&](int element) {
    const Id value = expansion.values[source][element];
    return stores_quantized ? value : convert(value, body.code[source].dtype, computed_as(dtype));
  };

  std::vector<Id> statements;
  for (const Run& run : runs_of(store.access, expansion.elements, true)) {
    if (store.combine) {
      const std::string pattern = fmt::format("merge<{}>($, $, $)", combiner_type(*store.combine));
      for (const auto& [offset, element] : run.elements) {
        statements.push_back(
            graph_.effect(pattern, {address(run, offset), value_at(element), run.inside}));
      }
      continue;
    }
    for (const auto& [first, width] : pieces_of(run.elements, run.base, dtype, 1)) {
      std::vector<Id> operands = {address(run, first)};
      std::string placeholders;
      for (int i = 0; i < width; ++i) {
        placeholders += i == 0 ? "$" : ", $";
        operands.push_back(value_at(std::prev(run.elements.upper_bound(first + i))->second));
      }
      operands.push_back(run.inside);
      statements.push_back(graph_.effect(fmt::format("store($, {}<{}, {}>({{{}}}), $)",
                                                     stores_quantized ? "pack_quantized" : "pack",
                                                     storage_type(dtype), width, placeholders),
                                         operands));
    }
  }
  return statements;
}

std::vector<Id> VectorLowering::prefetch(const Access& access,
                                         const std::vector<ElementIndex>& elements) {
  const DType dtype = writer_.schedule().buffers[access.buffer].dtype;
  std::vector<Id> statements;
  for (const Run& run : runs_of(access, elements, false)) {
    for (const Piece& piece : pieces_of(run.elements, run.base, dtype, 1)) {
      statements.push_back(
          graph_.effect("prefetch($, $)", {address(run, piece.first), run.inside}));
    }
  }
  return statements;
}

Id VectorLowering::exists(const ElementIndex& element) {
  Guard guard;
  for (const Coordinate& coordinate : element) {
    guard.insert(guard.end(), coordinate.exists.begin(), coordinate.exists.end());
  }
  return indices_.both(enabled_, indices_.holds(guard));
}

Id VectorLowering::masked(Id condition, Id value, Scalar otherwise, DType dtype) {
  return apply(ScalarOp::select, dtype, dtype,
               {condition, value, graph_.leaf(literal(otherwise, dtype))});
}

Id VectorLowering::combine(ReduceOp op, DType dtype, Id a, Id b) {
  return apply(combiner(op), dtype, dtype, {a, b});
}

std::vector<VectorLowering::Run> VectorLowering::runs_of(const Access& access,
                                                         const std::vector<ElementIndex>& elements,
                                                         bool is_store) {
  std::vector<Run> runs;
  for (int i = 0; i < std::ssize(elements); ++i) {
    const Index values = values_of(elements[i]);
    Guard guard = substitute(access.guard, values);
    for (int variable = 0; variable < std::ssize(values); ++variable) {
      const auto uses_it = [&](const Expr& expr) { return expr.uses(variable); };
      const bool is_looped = is_store && !elements[i][variable].is_loaded;
      if (is_looped || uses_it(access.offset) || std::ranges::any_of(access.guard, uses_it)) {
        const Guard& exists = elements[i][variable].exists;
        guard.insert(guard.end(), exists.begin(), exists.end());
      }
    }
    const Id inside = indices_.both(enabled_, indices_.holds(guard));
    if (inside == indices_.truth(false)) continue;
    const Expr offset = substitute(access.offset, values);
    const Expr base = offset.with_constant(0);
    auto run = std::ranges::find_if(
        runs, [&](const Run& other) { return other.inside == inside && other.base == base; });
    if (run == runs.end()) run = runs.insert(run, {access.buffer, base, inside});
    run->elements.emplace(offset.constant(), i);
  }
  return runs;
}

std::vector<Id> VectorLowering::read(const Instruction& instruction,
                                     const std::vector<ElementIndex>& elements) {
  const Buffer& buffer = writer_.schedule().buffers[instruction.access.buffer];
  // An aligned piece with one element in the buffer lies in it, if pieces tile the buffer.
  const int64_t loose_width =
      std::gcd(widest_access, std::gcd(term_divisor(buffer.size), buffer.size.constant()));
  std::vector<Id> values(elements.size(), graph_.leaf(literal(0.0, instruction.dtype)));
  for (const Run& run : runs_of(instruction.access, elements, false)) {
    for (const auto& [first, width] :
         pieces_of(run.elements, run.base, buffer.dtype, loose_width)) {
      const Id vector = load(run, first, width);
      for (auto wanted = run.elements.lower_bound(first);
           wanted != run.elements.lower_bound(first + width); ++wanted) {
        values[wanted->second] =
            element_of(vector, wanted->first - first, buffer.dtype, instruction.dtype);
      }
    }
  }
  return values;
}

Id VectorLowering::element_of(Id vector, int64_t position, DType stored, DType wanted) {
  if (is_quantized(wanted, stored)) {
    writer_.include("quantized.cuh");
    return graph_.value("float", fmt::format("unpack_quantized<{}>($)", position), {vector});
  }
  Id element = graph_.phrase(fmt::format("$.at[{}]", position), {vector});
  if (is_narrow_float(stored)) element = graph_.value("float", "widen($)", {element});
  return convert(element, stored, computed_as(wanted));
}

// The constant is added to the pointer, where it becomes part of the instruction.
Id VectorLowering::address(const Run& run, int64_t first) {
  const Expr joined = join_digits(run.base) + first;
  const std::string pointer = writer_.pointer_to(run.buffer);
  const Id base = indices_.index(joined.with_constant(0));
  if (joined.constant() == 0) return graph_.phrase(pointer + " + $", {base});
  return graph_.phrase(fmt::format("{} + $ + {}", pointer, joined.constant()), {base});
}

Id VectorLowering::load(const Run& run, int64_t first, int width) {
  const Buffer& buffer = writer_.schedule().buffers[run.buffer];
  const bool is_constant = buffer.kind == Buffer::Kind::constant;
  return graph_.load(
      fmt::format("Vector<{}, {}>", storage_type(buffer.dtype), width),
      fmt::format("load<{}{}>($, $)", width, is_constant && !pin_constants_ ? ", true" : ""),
      {address(run, first), run.inside}, static_cast<int>(byte_size(buffer.dtype, width)),
      is_constant ? 0 : ScalarGraph::inputs);
}

Id VectorLowering::apply(ScalarOp op, DType from, DType to, const std::vector<Id>& operands,
                         Accuracy accuracy) {
  const std::string_view type = value_type(to);
  if (op == ScalarOp::cast) return convert(operands[0], from, to);
  if (op == ScalarOp::select) {
    if (operands[0] == indices_.truth(true)) return operands[1];
    if (operands[0] == indices_.truth(false)) return operands[2];
    return graph_.value(type, "$ ? $ : $", operands);
  }
  const auto call = [&](std::string_view space) {
    return graph_.value(
        type, fmt::format("{}::{}({})", space, op_name(op), operands.size() == 1 ? "$" : "$, $"),
        operands);
  };
  const auto is_any = [&](std::initializer_list<ScalarOp> ops) {
    return is_float(from) && std::ranges::count(ops, op) != 0;
  };
  using enum ScalarOp;
  if (accuracy == Accuracy::exact && is_any({add, sub, mul, div, sqrt, exp})) return call("exact");
  if (is_any({add})) return graph_.value(type, "$ + $", operands);
  if (is_any({sub})) return graph_.value(type, "$ - $", operands);
  if (is_any({mul})) return graph_.value(type, "$ * $", operands);
  const bool has_coarse_form = computed_as(from) == DType::f32 && is_any({div, erf, tanh});
  return call(accuracy == Accuracy::coarse && has_coarse_form ? "coarse" : "scalar");
}

Id VectorLowering::convert(Id value, DType from, DType to) {
  if (computed_as(from) == to) return value;
  return graph_.value(value_type(to), fmt::format("scalar::cast<{}>($)", storage_type(to)),
                      {value});
}

Coordinate VectorLowering::bind(const Instruction& instruction, Id position, DType dtype) {
  const DType wide = dtype == DType::i32 ? dtype : DType::i64;
  const Id clamped =
      graph_.value("index_t", "clamp_position<index_t>($, $)",
                   {convert(position, dtype, wide), indices_.index(instruction.expr)});
  Coordinate coordinate{.value = indices_.variable(clamped, instruction.expr), .is_loaded = true};
  add_condition(coordinate.exists, instruction.expr - 1);
  return coordinate;
}

}  // namespace quench::cuda
