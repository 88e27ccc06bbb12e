#include "cpu/epilogue.h"

#include <algorithm>

#include "cpu/loops.h"

namespace quench::cpu {
namespace {

using Kind = Instruction::Kind;

/// The one instruction that uses a value, if nothing else does.
std::optional<int> sole_user(const Body& body, int value) {
  if (std::ranges::count(body.stores, value, &Store::value) != 0) return std::nullopt;
  std::optional<int> user;
  for (int i = 0; i < std::ssize(body.code); ++i) {
    const auto uses = std::ranges::count(body.code[i].operands, value);
    if (uses > 1 || (uses == 1 && user)) return std::nullopt;
    if (uses == 1) user = i;
  }
  return user;
}

}  // namespace

Epilogue::Epilogue(const Body& body, const Expr& columns, std::span<const Buffer> buffers) {
  Body rest = body;
  const auto result = std::ranges::find(body.code, Kind::result, &Instruction::kind);
  // The kernel moves whole vectors.
  if (columns.is_constant() && columns.constant() % simd().lanes == 0 &&
      std::ranges::count(body.code, Kind::result, &Instruction::kind) == 1 &&
      result->dtype == DType::f32) {
    auto sums = static_cast<int>(result - body.code.begin());
    for (auto user = sole_user(body, sums); user && take(body, body.code[*user], sums, buffers);
         user = sole_user(body, sums)) {
      sums = *user;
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
  if (user.kind != Kind::apply || user.dtype != DType::f32 || user.operands.size() != 2) {
    return false;
  }
  const Instruction& other = body.code[user.operands[user.operands[0] == sums ? 1 : 0]];
  if (user.scalar == ScalarOp::add && other.kind == Kind::load) {
    const std::optional<Matrix> addend = as_matrix(other.access, buffers);
    if (!addend || least_ || greatest_ || addends_.size() == Finish::most_addends) return false;
    addends_.push_back(*addend);
    return true;
  }
  // The order of a bound's operands decides the sign of a zero.
  if (other.kind != Kind::constant || user.operands[0] != sums || greatest_) return false;
  const auto bound = static_cast<float>(to_double(other.number));
  if (user.scalar == ScalarOp::max && !least_) {
    least_ = bound;
    return true;
  }
  if (user.scalar == ScalarOp::min) greatest_ = bound;
  return greatest_.has_value();
}

Finish Epilogue::finish(const Frame& frame) const {
  const auto locate = [&](const Matrix& matrix) {
    return Finish::Rows{reinterpret_cast<float*>(frame.buffers[matrix.buffer]) +
                            matrix.offset.evaluate(frame.symbols),
                        matrix.pitch.evaluate(frame.symbols)};
  };
  Finish finish = {.least = least_, .greatest = greatest_};
  std::ranges::transform(addends_, finish.addends.begin(), locate);
  if (out_) finish.out = locate(*out_);
  return finish;
}

}  // namespace quench::cpu
