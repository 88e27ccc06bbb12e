#include "cpu/tiles/tile_program.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <tuple>
#include <unordered_map>

#include "base/error.h"
#include "cpu/simd/lanes.h"
#include "cpu/tiles/chaining.h"

namespace quench::cpu {
namespace {

using Kind = TileOp::Kind;

/// Sums no longer than this are accurate enough without a running total in double.
constexpr int64_t longest_float_sum = 256;

int width_of(DType dtype) { return static_cast<int>(byte_size(dtype)); }

bool is_byte(DType dtype) { return dtype == DType::i8 || dtype == DType::u8; }

std::optional<Link::Op> link_for(ScalarOp op) {
  using enum Link::Op;
  // clang-format off
  switch (op) {
    case ScalarOp::add: return add;
    case ScalarOp::sub: return subtract;
    case ScalarOp::mul: return multiply;
    case ScalarOp::div: return divide;
    case ScalarOp::min: return min;
    case ScalarOp::max: return max;
    case ScalarOp::round: return round;
    case ScalarOp::select: return keep_if;
    default: return std::nullopt;
  }
  // clang-format on
}

/// From one divisor and one zero point. The room for kernels to overrun a lane holds it.
void make_quantizer(const MapCall& call) {
  static_assert(sizeof(Quantizer) <= lane_bytes(1, sizeof(float)));
  std::array<float, 2> given = {};
  for (size_t i = 0; i < given.size(); ++i) std::memcpy(&given[i], call.in[i].data, sizeof(float));
  new (call.out) Quantizer(given[0], given[1], call.to == DType::i8);
}

/// An op, and the type whose lanes it holds.
struct Typed {
  int op = -1;
  DType dtype = DType::f32;
};

/// Turns instructions and index expressions into ops, sharing equal ones.
class TileLowering {
 public:
  TileLowering(const Nest& nest, std::span<const Buffer> buffers)
      : nest_(nest), buffers_(buffers), program_{nest.shape, nest.columns} {
    ensure(!nest.shape.empty() && nest.shape.size() <= max_axes, "loops have 1 to 63 axes");
    for (const Instruction& instruction : nest.code) values_.push_back(lower(instruction));
    for (const Store& store : nest.stores) lower(store);
  }

  TileProgram take() { return std::move(program_); }

 private:
  int rank() const { return static_cast<int>(nest_.shape.size()); }
  Axes axes_of(int op) const { return op < 0 ? 0 : program_.ops[op].axes; }

  int add(TileOp op) {
    for (const int operand : op.operands) {
      if (op.kind == Kind::map) op.axes |= axes_of(operand);
    }
    op.triggers |= op.axes;
    const auto [twin, is_new] = twins_.try_emplace(
        {op.kind, op.width, op.operands, op.index, reinterpret_cast<uintptr_t>(op.map),
         reinterpret_cast<uintptr_t>(op.fold), op.scalar, op.from, op.to},
        static_cast<int>(program_.ops.size()));
    if (is_new) program_.ops.push_back(op);
    return twin->second;
  }

  int parameter(const Expr& value, int width = sizeof(int64_t)) {
    auto& parameters = program_.parameters;
    const auto index = static_cast<int>(std::ranges::find(parameters, value) - parameters.begin());
    if (index == std::ssize(parameters)) parameters.push_back(value);
    return add({.kind = Kind::parameter, .width = width, .index = index});
  }

  Typed constant(Scalar number, DType dtype) {
    const DType lanes = lane_type(dtype);
    int64_t bits = to_integer(number);
    if (lanes == DType::f32) bits = std::bit_cast<uint32_t>(static_cast<float>(to_double(number)));
    if (lanes == DType::f64) bits = std::bit_cast<int64_t>(to_double(number));
    if (lanes == DType::boolean) bits = to_double(number) != 0 ? 1 : 0;
    return {parameter(bits, width_of(lanes)), dtype};
  }

  int map(MapKernel kernel, int width, int a, int b = -1) {
    return kernel == nullptr ? a : add({.width = width, .operands = {a, b, -1}, .map = kernel});
  }

  int apply(ScalarOp scalar, DType from, DType to, std::array<int, 3> operands) {
    return add({.width = width_of(lane_type(to)),
                .operands = operands,
                .map = find_map(scalar, from, to),
                .scalar = scalar,
                .from = from,
                .to = to,
                .link = lane_type(from) == DType::f32 ? link_for(scalar) : std::nullopt});
  }

  int integer(ScalarOp scalar, int a, int b) {
    const DType to = is_comparison(scalar) ? DType::boolean : DType::i64;
    return apply(scalar, DType::i64, to, {a, b, -1});
  }

  Typed unpack(int op, DType stored) {
    return {map(find_unpack(stored), width_of(lane_type(stored)), op), stored};
  }

  int pack(int op, DType stored) {
    const TileOp& source = program_.ops[op];
    if (source.map != nullptr && source.kind == Kind::map && source.map == find_unpack(stored)) {
      return source.operands[0];
    }
    return map(find_pack(stored), width_of(stored), op);
  }

  /// Rounds or wraps lanes to a type that is narrower than they are.
  Typed narrow(int op, DType dtype) { return unpack(pack(op, dtype), dtype); }

  /// The operands of an op that applies `scalar` to floats, and otherwise -1.
  std::array<int, 3> operands_of(int op, ScalarOp scalar) const {
    const bool matches = op >= 0 && program_.ops[op].kind == Kind::map &&
                         program_.ops[op].map == simd().find_map(scalar);
    return matches ? program_.ops[op].operands : std::array{-1, -1, -1};
  }

  /// Casts floats. One kernel takes all the steps of a QuantizeLinear.
  int to_bytes(int op, DType byte) {
    if (const TileOp& source = program_.ops[op];
        source.link == Link::Op::load_i8 || source.link == Link::Op::load_u8) {
      return source.operands[0];
    }
    const auto number = [&](double value) { return constant(value, DType::f32).op; };
    const double least = byte == DType::i8 ? -128 : 0;
    const auto upper = operands_of(op, ScalarOp::min);
    const auto lower = operands_of(upper[0], ScalarOp::max);
    const auto sum = operands_of(lower[0], ScalarOp::add);
    const int x = operands_of(sum[0] >= 0 ? sum[0] : lower[0], ScalarOp::round)[0];
    if (x < 0 || lower[1] != number(least) || upper[1] != number(least + 255)) {
      return map(simd().find_narrowing(byte), 1, op);
    }
    const int zero_point = sum[0] >= 0 ? sum[1] : number(0);
    if (axes_of(x) != program_.all_axes() || axes_of(zero_point) != 0) {
      return map(simd().find_quantizer(byte), 1, x, zero_point);
    }
    auto quotient = operands_of(x, ScalarOp::div);
    if (quotient[0] < 0 || axes_of(quotient[1]) != 0) quotient = {x, number(1), -1};
    const int quantizer = add({.width = sizeof(float),
                               .operands = {quotient[1], zero_point, -1},
                               .map = make_quantizer,
                               .to = byte});
    return add({.width = 1,
                .operands = {quotient[0], quantizer, -1},
                .to = byte,
                .link = Link::Op::quantize});
  }

  Typed cast(Typed value, DType to) {
    if (value.dtype == to) return value;
    // Quantized tensors go between bytes and floats without the detour through i64 lanes.
    if (value.dtype == DType::f32 && is_byte(to)) return unpack(to_bytes(value.op, to), to);
    if (is_byte(value.dtype) && to == DType::f32) {
      return {add({.width = width_of(to),
                   .operands = {pack(value.op, value.dtype), -1, -1},
                   .map = simd().find_widening(value.dtype),
                   .link = value.dtype == DType::i8 ? Link::Op::load_i8 : Link::Op::load_u8}),
              to};
    }
    if (lane_type(value.dtype) == lane_type(to)) return narrow(value.op, to);
    return narrow(apply(ScalarOp::cast, value.dtype, to, {value.op, -1, -1}), to);
  }

  /// Folds from the value that varies least, so that the early steps are on small arrays.
  int combine(ScalarOp scalar, DType dtype, std::vector<int> operands) {
    std::ranges::stable_sort(operands, {}, [&](int op) { return axes_of(op); });
    int total = -1;
    for (const int op : operands)
      total = total < 0 ? op : apply(scalar, dtype, dtype, {total, op, -1});
    return total;
  }

  int lower(const AtomPtr& atom) {
    if (atom->variable_mask == 0) return parameter(Expr::of(atom));
    if (atom->kind == Atom::Kind::variable) {
      if (atom->id >= rank()) return bound_.at(atom->id);
      return add({.kind = Kind::coordinate,
                  .width = sizeof(int64_t),
                  .index = atom->id,
                  .axes = axis_bit(atom->id)});
    }
    if (const auto known = atoms_.find(atom); known != atoms_.end()) return known->second;
    const int a = lower(atom->a);
    const int b = lower(atom->b);
    const int op = atom->kind == Atom::Kind::min   ? integer(ScalarOp::min, a, b)
                   : atom->kind == Atom::Kind::max ? integer(ScalarOp::max, a, b)
                   : atom->kind == Atom::Kind::mod ? map(map_mod, sizeof(int64_t), a, b)
                                                   : map(map_floor_div, sizeof(int64_t), a, b);
    return atoms_[atom] = op;
  }

  /// A term as a factor that is fixed for the run, and the factors that hold variables.
  static std::pair<Expr, std::vector<AtomPtr>> separate(const Term& term) {
    Expr scale = term.coefficient;
    std::vector<AtomPtr> varying;
    for (const AtomPtr& factor : term.factors) {
      if (factor->variable_mask != 0) {
        varying.push_back(factor);
      } else {
        scale = scale * Expr::of(factor);
      }
    }
    return {scale, varying};
  }

  int lower_product(const Expr& scale, const std::vector<AtomPtr>& varying) {
    std::vector<int> factors;
    if (scale != 1 || varying.empty()) factors.push_back(parameter(scale));
    for (const AtomPtr& factor : varying) factors.push_back(lower(factor));
    return combine(ScalarOp::mul, DType::i64, factors);
  }

  std::vector<int> lower_terms(const Expr& expr) {
    Expr fixed = expr.constant();
    std::vector<int> terms;
    for (const Term& term : expr.terms()) {
      const auto [scale, varying] = separate(term);
      if (varying.empty()) {
        fixed = fixed + scale;
      } else {
        terms.push_back(lower_product(scale, varying));
      }
    }
    if (fixed != 0 || terms.empty()) terms.push_back(parameter(fixed));
    return terms;
  }

  int lower(const Expr& expr) { return combine(ScalarOp::add, DType::i64, lower_terms(expr)); }

  /// The same condition without the innermost axis, if that never tips it. With x below 8,
  /// `8 * y + x >= 0` is `y >= 0`, which is decided once for a whole run of lanes.
  Expr coarsen(const Expr& condition) const {
    if (!condition.uses(rank() - 1)) return condition;
    for (const Term& term : condition.terms()) {
      if (std::abs(term.coefficient) == 1) continue;
      Expr quotient = floor_div(condition, std::abs(term.coefficient));
      if (!quotient.uses(rank() - 1)) return quotient;
    }
    return condition;
  }

  int lower(const Guard& guard) {
    std::vector<int> conditions;
    for (const Expr& condition : guard) {
      conditions.push_back(integer(ScalarOp::less_equal, parameter(0), lower(coarsen(condition))));
    }
    return combine(ScalarOp::bit_and, DType::boolean, conditions);
  }

  DType dtype_of(int buffer) const {
    return buffer == window_buffer ? nest_.window_dtype : buffers_[buffer].dtype;
  }

  /// Adds the place, and gives an op on it with the axes that its address varies along.
  TileOp locate(Kind kind, const Access& access) {
    Addressing place{access.buffer, width_of(dtype_of(access.buffer))};
    Expr base = access.offset.constant();
    Shape strides(rank(), 0);
    std::array<std::vector<int>, 2> irregular;
    for (const Term& term : access.offset.terms()) {
      const auto [scale, varying] = separate(term);
      if (varying.empty()) {
        base = base + scale;
      } else if (varying.size() == 1 && varying[0]->kind == Atom::Kind::variable &&
                 varying[0]->id < rank()) {
        strides[varying[0]->id] = strides[varying[0]->id] + scale;
      } else {
        const int op = lower_product(scale, varying);
        irregular[axes_of(op) >> (rank() - 1)].push_back(op);
      }
    }
    if (access.buffer != window_buffer) place.size = parameter(buffers_[access.buffer].size);
    place.base = parameter(base);
    place.outer_offsets = combine(ScalarOp::add, DType::i64, irregular[0]);
    place.inner_offsets = combine(ScalarOp::add, DType::i64, irregular[1]);
    place.mask = lower(access.guard);

    TileOp op{
        .kind = kind, .width = place.width, .index = static_cast<int>(program_.places.size())};
    op.axes = axes_of(place.outer_offsets) | axes_of(place.inner_offsets) | axes_of(place.mask);
    for (int axis = 0; axis < rank(); ++axis) {
      place.strides.push_back(strides[axis] == 0 ? -1 : parameter(strides[axis]));
      if (strides[axis] != 0 || access.buffer == window_buffer) op.axes |= axis_bit(axis);
    }
    program_.places.push_back(std::move(place));
    return op;
  }

  Typed load(const Access& access, DType dtype) {
    return cast(unpack(add(locate(Kind::load, access)), dtype_of(access.buffer)), dtype);
  }

  Typed reduce(ReduceOp combine, Typed operand, DType dtype) {
    const Axes all = program_.all_axes();
    const bool picks_byte =
        is_byte(dtype) && (combine == ReduceOp::min || combine == ReduceOp::max);
    const DType part_type = picks_byte ? DType::f32 : dtype == DType::boolean ? DType::i64 : dtype;
    Shape lengths;
    for (int axis = 0; axis < rank(); ++axis) {
      if (nest_.columns & axis_bit(axis)) lengths.push_back(nest_.shape[axis]);
    }
    const bool widens = dtype == DType::f32 && combine == ReduceOp::sum &&
                        product(lengths).range().max > longest_float_sum;
    const DType total_type = widens ? DType::f64 : part_type;

    int part = add({.kind = Kind::fold,
                    .width = width_of(lane_type(part_type)),
                    .operands = {cast(operand, part_type).op, -1, -1},
                    .fold = find_fold(combine, part_type),
                    .axes = all & ~nest_.columns,
                    .triggers = all});
    if (widens) {
      part = cast({part, part_type}, total_type).op;
      program_.ops[part].triggers = all;
    }
    const int total =
        add({.kind = Kind::accumulate,
             .width = width_of(lane_type(total_type)),
             .operands = {part, constant(identity_of(combine, dtype), total_type).op, -1},
             .map = find_map(combiner(combine), total_type, total_type),
             .axes = all & ~nest_.columns,
             .triggers = all});
    return cast(narrow(total, total_type), dtype);
  }

  /// As a causal mask does. Float32 holds them exactly.
  bool compares_small_indices(const Instruction& instruction) const {
    return is_comparison(instruction.scalar) &&
           std::ranges::all_of(instruction.operands, [&](int operand) {
             const Instruction& source = nest_.code[operand];
             return source.kind == Instruction::Kind::index && source.dtype == DType::i64 &&
                    axes_of(values_[operand].op) != program_.all_axes() &&
                    source.expr.range().min >= -(1 << 24) && source.expr.range().max <= 1 << 24;
           });
  }

  Typed lower(const Instruction& instruction) {
    const DType dtype = instruction.dtype;
    std::array<int, 3> operands = {-1, -1, -1};
    Typed last;
    for (size_t i = 0; i < instruction.operands.size(); ++i) {
      last = values_[instruction.operands[i]];
      operands.at(i) = last.op;
    }
    switch (instruction.kind) {
      case Instruction::Kind::constant:
        return constant(instruction.number, dtype);
      case Instruction::Kind::index:
        return cast({lower(instruction.expr), DType::i64}, dtype);
      case Instruction::Kind::within:
        if (instruction.access.guard.empty()) return constant(int64_t{1}, DType::boolean);
        return {lower(instruction.access.guard), DType::boolean};
      case Instruction::Kind::load:
        return load(instruction.access, dtype);
      case Instruction::Kind::result:
        return load({window_buffer}, dtype);
      case Instruction::Kind::partner:
      case Instruction::Kind::moment:
      case Instruction::Kind::parameter:
        fail("internal error: the CPU was given a GPU's schedule. Please report this");
      case Instruction::Kind::reduce:
        return reduce(instruction.combine, last, dtype);
      case Instruction::Kind::bind: {
        const int below = integer(ScalarOp::min, last.op, lower(instruction.expr - 1));
        const int clamped = integer(ScalarOp::max, below, parameter(0));
        // Atoms that were lowered for an earlier meaning of the variable no longer hold.
        if (!bound_.insert_or_assign(instruction.variable, clamped).second) atoms_.clear();
        return {clamped, DType::i64};
      }
      case Instruction::Kind::apply:
        break;
    }
    if (instruction.scalar == ScalarOp::cast) return cast(last, dtype);
    if (compares_small_indices(instruction)) {
      // Only the few of each axis are converted, and all their pairs are compared in vectors.
      for (int i = 0; i < 2; ++i) operands[i] = cast({operands[i], DType::i64}, DType::f32).op;
      last.dtype = DType::f32;
    }
    const DType from = is_half(last.dtype) ? DType::f32 : last.dtype;
    return narrow(apply(instruction.scalar, from, dtype, operands), dtype);
  }

  void lower(const Store& store) {
    const DType stored = dtype_of(store.access.buffer);
    const Typed value = cast(values_[store.value], stored);
    TileOp op = locate(Kind::store, store.access);
    op.axes = program_.all_axes() & ~(store.per_row ? nest_.columns : 0);
    op.operands[0] = store.combine ? value.op : pack(value.op, stored);
    if (store.combine) {
      op.scalar = combiner(*store.combine);
      op.from = op.to = is_half(stored) ? DType::f32 : stored;
      op.map = find_map(op.scalar, op.from, op.to);
      program_.places.back().unpack = find_unpack(stored);
      program_.places.back().pack = find_pack(stored);
    }
    add(op);
  }

  using Key =
      std::tuple<Kind, int, std::array<int, 3>, int, uintptr_t, uintptr_t, ScalarOp, DType, DType>;

  const Nest& nest_;
  std::span<const Buffer> buffers_;
  TileProgram program_;
  std::vector<Typed> values_;
  std::map<Key, int> twins_;
  std::unordered_map<int, int> bound_;
  std::unordered_map<AtomPtr, int> atoms_;
};

/// What the ops that `is_goal` picks need. Other accumulators are left out if `has_totals`.
Pass pass_for(const TileProgram& program, bool has_totals,
              const std::function<bool(int)>& is_goal) {
  Pass pass;
  std::vector<bool> needed(program.ops.size());
  for (int i = static_cast<int>(program.ops.size()) - 1; i >= 0; --i) {
    const bool accumulates = program.ops[i].kind == Kind::accumulate;
    if (!is_goal(i) && (!needed[i] || (accumulates && has_totals))) continue;
    pass.ops.push_back(i);
    if (accumulates && has_totals) pass.accumulators.push_back(i);
    for (const int input : program.inputs_of(program.ops[i])) needed[input] = true;
  }
  std::ranges::reverse(pass.ops);
  return pass;
}

void plan_passes(TileProgram& program) {
  const auto& ops = program.ops;
  program.whole = pass_for(program, false, [&](int i) { return ops[i].kind == Kind::store; });
  if (program.columns == 0) return;

  // An op's depth is the number of passes that must come before it.
  std::vector<int> depth(ops.size());
  const auto in_pass = [&](int i) {
    return ops[i].kind == Kind::accumulate ||
           (ops[i].kind == Kind::store && ops[i].axes == program.all_axes());
  };
  int passes = 0;
  for (const int i : program.whole.ops) {
    for (const int input : program.inputs_of(ops[i])) {
      depth[i] = std::max(depth[i], depth[input] + (ops[input].kind == Kind::accumulate ? 1 : 0));
    }
    if (in_pass(i)) passes = std::max(passes, depth[i] + 1);
  }
  for (int pass = 0; pass < passes; ++pass) {
    program.column_passes.push_back(pass_for(program, true, [&](int i) {
      return in_pass(i) && depth[i] == pass && std::ranges::binary_search(program.whole.ops, i);
    }));
  }
  program.per_row =
      pass_for(program, true, [&](int i) { return ops[i].kind == Kind::store && !in_pass(i); });
}

void find_outlets(TileProgram& program) {
  const std::vector<int>& order = program.whole.ops;
  for (size_t i = 1; i < order.size(); ++i) {
    TileOp& value = program.ops[order[i - 1]];
    const TileOp& store = program.ops[order[i]];
    if (store.kind == Kind::store && store.map == nullptr && value.kind == Kind::map &&
        value.axes == program.all_axes() && program.inputs_of(store) == std::vector{order[i - 1]} &&
        store.operands[0] == order[i - 1]) {
      value.outlet = store.index;
    }
  }
}

/// Values that vary along every axis never outlive their tile, so they take turns in few slots.
void assign_memory(TileProgram& program) {
  std::vector<int> last_use(program.ops.size(), -1);
  for (const int i : program.whole.ops) {
    for (const int input : program.inputs_of(program.ops[i])) last_use[input] = i;
  }
  std::vector<size_t> free_slots;
  for (const int i : program.whole.ops) {
    TileOp& op = program.ops[i];
    if (op.kind != Kind::store) {
      const bool shares = op.axes == program.all_axes();
      if (shares && !free_slots.empty()) {
        op.offset = free_slots.back();
        free_slots.pop_back();
      } else {
        op.offset = program.bytes;
        program.bytes += lane_bytes(op.axes == 0 ? 1 : tile_lanes, shares ? 8 : op.width);
      }
    }
    for (const int input : program.inputs_of(op)) {
      if (last_use[input] != i || program.ops[input].axes != program.all_axes()) continue;
      free_slots.push_back(program.ops[input].offset);
      last_use[input] = -1;
    }
  }
}

}  // namespace

Nest nest_of(const Function& function, DType window_dtype) {
  const Store store{{window_buffer}, static_cast<int>(function.code.size()) - 1};
  return {function.shape, 0, function.code, {store}, window_dtype};
}

std::vector<int> TileProgram::inputs_of(const TileOp& op) const {
  std::vector<int> inputs(op.operands.begin(), op.operands.end());
  for (const Link& link : op.links) inputs.insert(inputs.end(), {link.operand, link.condition});
  if (op.kind == Kind::load || op.kind == Kind::store) {
    const Addressing& place = places[op.index];
    inputs.insert(inputs.end(), {place.outer_offsets, place.inner_offsets, place.mask});
  }
  std::erase_if(inputs, [&](int i) { return i < 0 || ops[i].kind == Kind::parameter; });
  return inputs;
}

std::vector<int> TileProgram::buffers(std::vector<int> others) const {
  for (const Addressing& place : places) {
    if (place.buffer != window_buffer) others.push_back(place.buffer);
  }
  return others;
}

TileProgram lower(const Nest& nest, std::span<const Buffer> buffers) {
  TileProgram program = TileLowering(nest, buffers).take();
  form_chains(program);
  plan_passes(program);
  find_outlets(program);
  assign_memory(program);
  return program;
}

}  // namespace quench::cpu
