#include "engine/plan/archive.h"

#include <algorithm>
#include <bit>

#include "shape/atoms.h"

namespace quench {
namespace {

constexpr int deepest_nesting = 256;

template <size_t index = 0>
Op blank_op(size_t wanted) {
  if constexpr (index == std::variant_size_v<Op>) {
    fail("it has an unknown primitive");
  } else if constexpr (std::is_same_v<std::variant_alternative_t<index, Op>, op::Constant>) {
    return wanted == index ? op::Constant(Tensor()) : blank_op<index + 1>(wanted);
  } else {
    return wanted == index ? Op(std::in_place_index<index>) : blank_op<index + 1>(wanted);
  }
}

/// Each primitive is taken apart by a structured binding, so that a new member is not overlooked.
struct OpFields {
  Archive& archive;

  // clang-format off
  void operator()(op::Input& op) const { auto& [a] = op; archive(a); }
  void operator()(op::Constant& /*op*/) const {}
  void operator()(op::Sizes& op) const { auto& [a] = op; archive(a); }
  void operator()(op::Iota& op) const { auto& [a] = op; archive(a); }
  void operator()(op::Pointwise& op) const { auto& [a] = op; archive(a); Archive::check(a <= ScalarOp::select); }
  void operator()(op::Reindex& op) const { auto& [a, b, c] = op; archive(a, b, c); }
  void operator()(op::Gather& op) const { auto& [a, b] = op; archive(a, b); }
  void operator()(op::Scatter& op) const { auto& [a, b, c, d] = op; archive(a, b, c, d); Archive::check(c <= ReduceOp::max); }
  void operator()(op::Concat& op) const { auto& [a] = op; archive(a); }
  void operator()(op::Reduce& op) const { auto& [a, b] = op; archive(a, b); Archive::check(a <= ReduceOp::max); }
  void operator()(op::Scan& op) const { auto& [a] = op; archive(a); Archive::check(a <= ReduceOp::max); }
  void operator()(op::Sort& op) const { auto& [a] = op; archive(a); }
  void operator()(op::Nms& op) const { auto& [a, b, c, d] = op; archive(a, b, c, d); }
  void operator()(op::MatMul& op) const { static_assert(std::is_empty_v<std::decay_t<decltype(op)>>); }
  void operator()(op::Conv& op) const { auto& [a, b, c, d] = op; archive(a, b, c, d); }
  void operator()(op::Attention& op) const { auto& [a] = op; archive(a); }
  void operator()(op::PackedMatMul& op) const { auto& [a, b, c, d, e] = op.format; archive(a, b, c, d, e); }
  // clang-format on
};

}  // namespace

/// Zigzag, seven bits to a byte.
void Archive::transfer(int64_t& number) {
  if (!reads_) {
    uint64_t bits = static_cast<uint64_t>(number) << 1U ^ (number < 0 ? ~uint64_t{0} : 0);
    for (; bits >= 128; bits >>= 7U) written_ += static_cast<char>(bits | 128U);
    written_ += static_cast<char>(bits);
    return;
  }
  uint64_t bits = 0;
  for (unsigned shift = 0, byte = 128; byte >= 128; shift += 7) {
    check(!unread_.empty() && shift < 64);
    byte = static_cast<unsigned char>(unread_.front());
    unread_.remove_prefix(1);
    bits |= uint64_t{byte & 127U} << shift;
  }
  number = static_cast<int64_t>(bits >> 1U ^ (0 - (bits & 1U)));
}

void Archive::transfer(double& number) {
  auto bits = std::bit_cast<int64_t>(number);
  transfer(bits);
  number = std::bit_cast<double>(bits);
}

size_t Archive::transfer_count(size_t count) {
  transfer(count);
  check(!reads_ || count <= unread_.size());
  return count;
}

void Archive::transfer_symbols(std::vector<Expr>& symbols) {
  symbols_ = transfer_count(symbols.size());
  symbols.resize(symbols_);
  for (Expr& symbol : symbols) transfer(symbol);
}

size_t Archive::transfer_reference(size_t known, size_t count) {
  transfer(known);
  check(!reads_ || known <= count);
  return known;
}

void Archive::transfer(std::string& text) {
  const size_t size = transfer_count(text.size());
  if (!reads_) {
    written_ += text;
    return;
  }
  text = unread_.substr(0, size);
  unread_.remove_prefix(size);
}

void Archive::transfer(Scalar& scalar) {
  bool is_integer = std::holds_alternative<int64_t>(scalar);
  transfer(is_integer);
  if (reads_) scalar = is_integer ? Scalar(int64_t{0}) : Scalar(0.0);
  std::visit([&](auto& number) { transfer(number); }, scalar);
}

void Archive::transfer(Expr& expr) {
  size_t* const own = reads_ ? nullptr : &expr_numbers_[expr];
  if (const size_t known = transfer_reference(reads_ ? 0 : *own, exprs_.size())) {
    expr = exprs_[known - 1];
    return;
  }
  check(++depth_ <= deepest_nesting || !reads_);
  int64_t constant = expr.constant();
  std::vector<Term> terms(expr.terms().begin(), expr.terms().end());
  (*this)(constant, terms);
  --depth_;
  if (reads_) {
    check(std::ranges::all_of(terms, [](const Term& term) {
      return !term.factors.empty() && std::ranges::is_sorted(term.factors, atom_before);
    }));
    expr = Expr::sum(std::move(terms), constant);
  }
  exprs_.push_back(expr);
  if (own != nullptr) *own = exprs_.size();
}

void Archive::transfer(AtomPtr& atom) {
  Atom parts = reads_ ? Atom() : *atom;
  (*this)(parts.kind, parts.id, parts.a, parts.b, parts.range.min, parts.range.max);
  if (!reads_) return;
  const bool is_symbol = parts.kind == Atom::Kind::symbol;
  check(parts.kind <= Atom::Kind::max && parts.id >= 0 && parts.range.min <= parts.range.max &&
        (!is_symbol || static_cast<size_t>(parts.id) < symbols_));
  const Expr alone = make_atom(parts.kind, parts.id, parts.a, parts.b, parts.range);
  check(alone.as_atom() != nullptr);
  atom = alone.terms()[0].factors[0];
}

void Archive::transfer(OriginPtr& origin) {
  size_t* const own = reads_ ? nullptr : &origin_numbers_[origin.get()];
  if (const size_t known = transfer_reference(reads_ ? 0 : *own, origins_.size())) {
    origin = origins_[known - 1];
    return;
  }
  check(++depth_ <= deepest_nesting || !reads_);
  Origin parts = reads_ ? Origin() : *origin;
  auto& [node, op_type, tensor, merged, needs_float32] = parts;
  (*this)(node, op_type, tensor, merged, needs_float32);
  --depth_;
  check(std::ranges::count(merged, nullptr) == 0);
  if (reads_) origin = std::make_shared<const Origin>(std::move(parts));
  origins_.push_back(origin);
  if (own != nullptr) *own = origins_.size();
}

void Archive::transfer(Requirement& requirement) {
  auto& [kind, expr, assumed, what, origin] = requirement;
  (*this)(kind, expr, assumed, what, origin);
  check(!expr.has_variables());
}

void Archive::transfer(Op& op) {
  size_t index = op.index();
  transfer(index);
  if (reads_) op = blank_op(index);
  std::visit(OpFields{*this}, op);
}

}  // namespace quench
