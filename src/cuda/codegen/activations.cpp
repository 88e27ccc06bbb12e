#include "cuda/codegen/activations.h"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <numbers>

#include "cuda/codegen/spelling.h"

namespace quench::cuda {
namespace {

/// Coefficients, from the constant one up.
using Cubic = std::array<double, 4>;

std::optional<Cubic> product_of(const Cubic& a, const Cubic& b) {
  Cubic result = {};
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < b.size(); ++j) {
      if (a[i] * b[j] == 0) continue;
      if (i + j >= result.size()) return std::nullopt;
      result[i + j] += a[i] * b[j];
    }
  }
  return result;
}

class Matcher {
 public:
  explicit Matcher(const std::vector<Instruction>& code) : code_(code) {}

  std::optional<Activation> gelu(int last) const {
    const std::optional<int> halved = beside(last, ScalarOp::mul, 0.5);
    const int product = halved.value_or(last);
    for (size_t side = 0; is_plain(product, ScalarOp::mul) && side < 2; ++side) {
      const int factor = code_[product].operands[side];
      const int other = code_[product].operands[1 - side];
      const std::optional<int> x = halved ? factor : beside(factor, ScalarOp::mul, 0.5);
      const std::optional<int> function = beside(other, ScalarOp::add, 1);
      if (!x || !function) continue;
      if (std::optional<Activation> found = with_function(*x, *function)) return found;
    }
    return std::nullopt;
  }

  /// The importer spells a softplus as max(x, 0) + log1p(exp(-|x|)).
  std::optional<Activation> tanh_softplus(int last) const {
    using enum ScalarOp;
    if (!is_plain(last, tanh) || !is_plain(code_[last].operands[0], add)) return std::nullopt;
    const std::vector<int>& terms = code_[code_[last].operands[0]].operands;
    int x = terms[1];
    for (const ScalarOp op : {log1p, exp, neg, abs}) {
      if (!is_plain(x, op)) return std::nullopt;
      x = code_[x].operands[0];
    }
    if (beside(terms[0], max, 0, 0) != x) return std::nullopt;
    return Activation{x, "scalar::tanh_softplus($)"};
  }

 private:
  static constexpr double rounding = 1e-7;

  bool is_plain(int i, ScalarOp op) const {
    const Instruction& step = code_[i];
    return step.kind == Instruction::Kind::apply && step.scalar == op && !step.exact &&
           step.dtype == DType::f32;
  }

  /// The other operand, where one is about this number.
  std::optional<int> beside(int i, ScalarOp op, double number, double tolerance = rounding) const {
    for (size_t side = 0; is_plain(i, op) && side < 2; ++side) {
      const Instruction& operand = code_[code_[i].operands[side]];
      if (operand.kind == Instruction::Kind::constant &&
          std::abs(to_double(operand.number) - number) <= tolerance) {
        return code_[i].operands[1 - side];
      }
    }
    return std::nullopt;
  }

  std::optional<Cubic> cubic_of(int i, int x, int depth = 6) const {
    if (i == x) return Cubic{0, 1};
    if (code_[i].kind == Instruction::Kind::constant) return Cubic{to_double(code_[i].number)};
    const bool is_sum = is_plain(i, ScalarOp::add);
    if (depth == 0 || (!is_sum && !is_plain(i, ScalarOp::mul))) return std::nullopt;
    const std::optional<Cubic> a = cubic_of(code_[i].operands[0], x, depth - 1);
    const std::optional<Cubic> b = cubic_of(code_[i].operands[1], x, depth - 1);
    if (!a || !b) return std::nullopt;
    if (!is_sum) return product_of(*a, *b);
    return Cubic{(*a)[0] + (*b)[0], (*a)[1] + (*b)[1], (*a)[2] + (*b)[2], (*a)[3] + (*b)[3]};
  }

  std::optional<Activation> with_function(int x, int function) const {
    const bool is_erf = is_plain(function, ScalarOp::erf);
    if (!is_erf && !is_plain(function, ScalarOp::tanh)) return std::nullopt;
    const auto [constant, linear, square, cubic] =
        cubic_of(code_[function].operands[0], x).value_or(Cubic{1});
    if (constant != 0 || square != 0) return std::nullopt;
    if (is_erf) {
      if (cubic != 0 || std::abs(linear - 1 / std::numbers::sqrt2) > rounding) return std::nullopt;
      return Activation{x, "coarse::gelu($)"};
    }
    const auto is_moderate = [](double coefficient) {
      return coefficient > 1e-3 && coefficient < 8;
    };
    if (!is_moderate(linear) || !is_moderate(cubic)) return std::nullopt;
    return Activation{x, fmt::format("coarse::tanh_gelu($, {}, {})", literal(linear, DType::f32),
                                     literal(cubic, DType::f32))};
  }

  const std::vector<Instruction>& code_;
};

}  // namespace

std::optional<Activation> activation_at(const std::vector<Instruction>& code, int last,
                                        bool coarse) {
  const Matcher matcher(code);
  if (std::optional<Activation> found = matcher.tanh_softplus(last)) return found;
  return coarse ? matcher.gelu(last) : std::nullopt;
}

}  // namespace quench::cuda
