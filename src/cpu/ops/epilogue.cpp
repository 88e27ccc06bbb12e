#include "cpu/ops/epilogue.h"

#include <algorithm>
#include <cmath>

#include "cpu/tiles/loops.h"

namespace quench::cpu {
namespace {

using Kind = Instruction::Kind;

/// An instruction for each use of a value, or none if it is stored too.
std::vector<int> users_of(const Body& body, int value) {
  std::vector<int> users;
  if (std::ranges::count(body.stores, value, &Store::value) != 0) return users;
  for (int i = 0; i < std::ssize(body.code); ++i) {
    users.insert(users.end(), std::ranges::count(body.code[i].operands, value), i);
  }
  return users;
}

std::optional<int> sole_user(const Body& body, int value) {
  const std::vector<int> users = users_of(body, value);
  return users.size() == 1 ? std::optional(users.front()) : std::nullopt;
}

bool applies(const Instruction& instruction, ScalarOp op) {
  return instruction.kind == Kind::apply && instruction.dtype == DType::f32 &&
         instruction.scalar == op;
}

/// The c of op(x, c), unless it is NaN. The order of a bound's operands decides the sign of a zero.
std::optional<float> constant_of(const Body& body, const Instruction& instruction, ScalarOp op) {
  if (!applies(instruction, op)) return std::nullopt;
  const Instruction& second = body.code[instruction.operands[1]];
  if (second.kind != Kind::constant || std::isnan(to_double(second.number))) return std::nullopt;
  return static_cast<float>(to_double(second.number));
}

struct Gated {
  Gate gate;
  int value = 0;
};

/// The gate that alone uses a value, if there is one.
std::optional<Gated> find_gate(const Body& body, int value) {
  const std::vector<int> users = users_of(body, value);
  if (users.size() != 2 || !applies(body.code[users[1]], ScalarOp::mul)) return std::nullopt;
  // The kernel fuses the gate's multiply-add.
  if (body.code[users[0]].exact) return std::nullopt;
  std::optional<int> next = users[0];
  const auto follow = [&](ScalarOp op, float& constant) {
    const std::optional<float> found =
        next ? constant_of(body, body.code[*next], op) : std::nullopt;
    if (!found) return false;
    constant = *found;
    next = sole_user(body, *next);
    return true;
  };
  Gate gate;
  follow(ScalarOp::mul, gate.scale);
  follow(ScalarOp::add, gate.shift);
  const bool clamps = follow(ScalarOp::max, gate.least) && follow(ScalarOp::min, gate.greatest);
  return clamps && next == users[1] ? std::optional(Gated{gate, users[1]}) : std::nullopt;
}

}  // namespace

Epilogue::Epilogue(const Body& body, std::span<const Buffer> buffers, bool kernel_finishes) {
  Body rest = body;
  const auto result = std::ranges::find(body.code, Kind::result, &Instruction::kind);
  if (kernel_finishes && std::ranges::count(body.code, Kind::result, &Instruction::kind) == 1 &&
      result->dtype == DType::f32) {
    auto sums = static_cast<int>(result - body.code.begin());
    for (auto user = sole_user(body, sums); user && take(body, body.code[*user], sums, buffers);
         user = sole_user(body, sums)) {
      sums = *user;
    }
    if (const std::optional<Gated> gated = find_gate(body, sums)) {
      gate_ = gated->gate;
      sums = gated->value;
    }
    rest.code[sums] = *result;
    if (body.stores.size() == 1) {
      const Store& store = body.stores.front();
      if (store.value == sums && !store.per_row && !store.combine) {
        out_ = as_matrix(store.access, buffers);
      }
    }
  }
  rest_ = lower(nest_of(rest), buffers);
}

std::optional<Epilogue::Matrix> Epilogue::as_matrix(const Access& access,
                                                    std::span<const Buffer> buffers) {
  const Expr& offset = access.offset;
  const bool follows_data = offset.variable_mask() >> (column_variable + 1) != 0;
  if (buffers[access.buffer].dtype != DType::f32 || !access.guard.empty() || follows_data) {
    return std::nullopt;
  }
  const std::optional<Expr> pitch = stride_of(offset, row_variable);
  if (!pitch || pitch->has_variables() || stride_of(offset, column_variable) != Expr(1)) {
    return std::nullopt;
  }
  return Matrix{access.buffer, substitute(offset, Index{0, 0}), *pitch};
}

bool Epilogue::take(const Body& body, const Instruction& user, int sums,
                    std::span<const Buffer> buffers) {
  if (greatest_) return false;
  if (applies(user, ScalarOp::add)) {
    const Instruction& other = body.code[user.operands[user.operands[0] == sums ? 1 : 0]];
    if (other.kind != Kind::load || least_ || addends_.size() == Finish::most_addends) return false;
    const std::optional<Matrix> addend = as_matrix(other.access, buffers);
    if (addend) addends_.push_back(*addend);
    return addend.has_value();
  }
  if (!least_ && applies(user, ScalarOp::max)) {
    least_ = constant_of(body, user, ScalarOp::max);
    return least_.has_value();
  }
  greatest_ = constant_of(body, user, ScalarOp::min);
  return greatest_.has_value();
}

Finish Epilogue::finish(const Frame& frame) const {
  const auto locate = [&](const Matrix& matrix) {
    return Finish::Rows{reinterpret_cast<float*>(frame.buffers[matrix.buffer]) +
                            matrix.offset.evaluate(frame.symbols),
                        matrix.pitch.evaluate(frame.symbols)};
  };
  Finish finish = {.least = least_, .greatest = greatest_, .gate = gate_};
  std::ranges::transform(addends_, finish.addends.begin(), locate);
  if (out_) finish.out = locate(*out_);
  return finish;
}

}  // namespace quench::cpu
