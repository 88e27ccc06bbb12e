#include "ir/graph.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "base/error.h"
#include "base/hash.h"
#include "base/limits.h"
#include "base/work.h"
#include "ir/recipes.h"
#include "ir/symbols.h"

namespace quench {
namespace {

/// Constants up to this size are compared by content.
constexpr size_t small_constant_bytes = 4096;

uint64_t hash_of(const Node& node) {
  uint64_t hash = mix_hash(node.op.index() + 1, static_cast<uint64_t>(node.dtype));
  ir::for_each_expr(node, [&](const Expr& expr) { hash = mix_hash(hash, expr.hash()); });
  for (const Value operand : node.operands) hash = mix_hash(hash, operand->id);
  if (const auto* input = node.as<op::Input>()) hash = mix_hash(hash, input->position);
  if (const auto* constant = node.as<op::Constant>()) {
    const Bytes& bytes = constant->peek().bytes;
    if (constant->recipe() != nullptr) hash = mix_hash(hash, constant->recipe()->id);
    hash = mix_hash(hash, bytes.size() <= small_constant_bytes
                              ? std::hash<std::string_view>()(bytes.text())
                              : std::hash<const void*>()(bytes.data()));
  }
  return hash;
}

bool mentions_symbols(const Node& node) {
  bool found = false;
  ir::for_each_expr(node, [&](const Expr& expr) { found = found || ir::newest_symbol(expr) >= 0; });
  return found;
}

}  // namespace

const Tensor& op::Constant::tensor() const {
  if (recipe_ != nullptr) ir::pin_recipe(recipe_);
  return tensor_;
}

bool op::Constant::operator==(const Constant& other) const {
  const Bytes& mine = tensor_.bytes;
  const Bytes& theirs = other.tensor_.bytes;
  if (mine.size() != theirs.size() || recipe_ != other.recipe_) return false;
  return mine.size() <= small_constant_bytes ? mine.text() == theirs.text()
                                             : mine.data() == theirs.data();
}

bool Requirement::holds(std::span<const int64_t> symbols) const {
  const int64_t value = expr.evaluate(symbols);
  return kind == Kind::zero ? value == 0 : value >= 0;
}

void Requirement::enforce(std::span<const int64_t> symbols) const {
  if (!holds(symbols)) fail("the model cannot take these inputs: {}{}", place_of(origin), what);
}

std::string place_of(const OriginPtr& origin) {
  if (!origin) return "";
  return fmt::format("at {} \"{}\", ", origin->op_type,
                     origin->node.empty() ? origin->tensor : origin->node);
}

Expr Graph::add_symbol(Range range, int64_t hint) {
  return symbols.emplace_back(Expr::symbol(static_cast<int>(symbols.size()), range, hint));
}

Value Graph::add_input(std::string name, DType dtype, Shape shape) {
  for (const Expr& size : shape) {
    input_symbols_ = std::max(input_symbols_, ir::newest_symbol(size) + 1);
  }
  const Value value =
      intern(op::Input{static_cast<int>(inputs.size())}, dtype, std::move(shape), {});
  inputs.push_back({std::move(name), value});
  return value;
}

bool Graph::is_required(Requirement::Kind kind, const Expr& expr) const {
  const Expr terms = expr.with_constant(0);
  const auto [first, last] = requirement_positions_.equal_range(terms.hash());
  count_work(std::distance(first, last) / 8);
  return std::any_of(first, last, [&](const auto& entry) {
    if (entry.second >= requirements.size()) return false;
    const Requirement& known = requirements[entry.second];
    const bool says_as_much = kind == Requirement::Kind::zero
                                  ? known.expr.constant() == expr.constant()
                                  : known.expr.constant() <= expr.constant();
    return known.kind == kind && says_as_much && known.expr.with_constant(0) == terms;
  });
}

void Graph::add_requirement(Requirement requirement) {
  // An assumption stays one: requirements found after it may exist only because of it.
  const Requirement::Kind kind = requirement.kind;
  if (is_required(kind, requirement.expr)) return;
  if (kind == Requirement::Kind::zero && is_required(kind, -requirement.expr)) return;
  const std::pair<const uint64_t, size_t> entry(requirement.expr.with_constant(0).hash(),
                                                requirements.size());
  const auto [first, last] = requirement_positions_.equal_range(entry.first);
  if (std::find(first, last, entry) == last) requirement_positions_.insert(entry);
  requirements.push_back(std::move(requirement));
}

bool Graph::requires_at_least(const Expr& a, const Expr& b) const {
  // Exporters clamp with INT64_MAX, where subtraction overflows.
  constexpr int64_t vast = int64_t{1} << 60U;
  const auto is_vast = [](const Expr& x) { return x.constant() > vast || x.constant() < -vast; };
  return !is_vast(a) && !is_vast(b) && is_required(Requirement::Kind::nonnegative, a - b);
}

Expr Graph::simplified(const Expr& size) const {
  Expr result = size;
  for (const Term& term : size.terms()) {
    const Atom& atom = *term.factors[0];
    const bool is_max = atom.kind == Atom::Kind::max;
    if (term.factors.size() > 1 || (!is_max && atom.kind != Atom::Kind::min)) continue;
    const bool a_is_greater = requires_at_least(atom.a, atom.b);
    if (!a_is_greater && !requires_at_least(atom.b, atom.a)) continue;
    const Expr& chosen = a_is_greater == is_max ? atom.a : atom.b;
    result = result + (chosen - Expr::of(term.factors[0])) * term.coefficient;
  }
  return result;
}

void Graph::require_equal(const Expr& a, const Expr& b, std::string_view what) {
  if (provably_equal(a, b)) return;
  if (provably_differ(a, b)) fail("{}, but they are {} and {}", what, a, b);
  add_requirement({Requirement::Kind::zero, a - b, false, std::string(what), origin});
}

void Graph::require_at_least(const Expr& a, const Expr& b, std::string_view what) {
  if (provably_nonnegative(a - b)) return;
  if (provably_less(a, b)) fail("{}, but {} is less than {}", what, a, b);
  add_requirement({Requirement::Kind::nonnegative, a - b, false, std::string(what), origin});
}

bool Graph::assume_equal(const Expr& a, const Expr& b) {
  if (provably_equal(a, b) || simplified(a) == simplified(b)) return true;
  // The hint of a size that data gives is too wild a guess to rely on.
  if (!may_assume || a.hint() != b.hint() || !ir::is_set_by_inputs(*this, a - b)) return false;
  add_requirement(
      {Requirement::Kind::zero, a - b, true, "two sizes were taken to be equal", origin});
  return true;
}

bool Graph::assume_at_least(const Expr& a, const Expr& b) {
  if (min(a, b) == b || requires_at_least(a, b)) return true;
  if (!may_assume || a.hint() < b.hint() || !ir::is_set_by_inputs(*this, a - b)) return false;
  // The hints may break a requirement.
  if (requires_at_least(b - 1, a)) return false;
  add_requirement({Requirement::Kind::nonnegative, a - b, true,
                   "a size was taken to be within a bound", origin});
  return true;
}

Expr Graph::undecided_broadcast(const Expr& a, const Expr& b) {
  std::vector<Expr> sizes;
  for (const Expr& side : {a, b}) {
    const auto known = std::ranges::find(broadcasts_, side, &Broadcast::size);
    const std::vector<Expr> members = known != broadcasts_.end() ? known->of : std::vector{side};
    sizes.insert(sizes.end(), members.begin(), members.end());
  }
  std::ranges::sort(sizes, {}, &Expr::hash);
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  const auto known = std::ranges::find(broadcasts_, sizes, &Broadcast::of);
  if (known != broadcasts_.end()) return known->size;

  Expr greatest = sizes[0];
  Expr none_is_empty = 1;
  for (const Expr& size : sizes) {
    greatest = max(greatest, size);
    none_is_empty = min(none_is_empty, size);
  }
  return broadcasts_.emplace_back(Broadcast{greatest * none_is_empty, std::move(sizes)}).size;
}

Value Graph::intern(Op op, DType dtype, Shape shape, std::vector<Value> operands) {
  if (shape.size() > limits::rank) {
    fail("a tensor has {} axes, but the limit is {}", shape.size(), limits::rank);
  }
  count_work(16 + std::ssize(shape) + std::ssize(operands));
  Node node{std::move(op), dtype, std::move(shape), std::move(operands), this,
            node_count(),  origin};
  const uint64_t hash = hash_of(node);
  const auto [first, last] = twins_.equal_range(hash);
  for (auto twin = first; twin != last; ++twin) {
    const Node& other = *twin->second;
    if (other.dtype == node.dtype && other.operands == node.operands && other.shape == node.shape &&
        other.op == node.op) {
      return &other;
    }
  }
  node.reads_inputs = node.is<op::Input>();
  for (const Value operand : node.operands) {
    node.reads_inputs |= operand->reads_inputs;
    node.reads_symbols |= operand->reads_symbols;
  }
  node.reads_symbols = node.reads_symbols || mentions_symbols(node);
  const Value value = &nodes_.emplace_back(std::move(node));
  twins_.emplace(hash, value);
  return value;
}

std::vector<Value> Graph::live_nodes() const {
  std::vector<Value> roots;
  for (const Port& output : outputs) roots.push_back(output.value);
  return nodes_behind(roots);
}

std::vector<Value> nodes_behind(const std::vector<Value>& roots) {
  std::unordered_set<Value> seen;
  std::vector<Value> found;
  const auto add = [&](Value value) {
    if (seen.insert(value).second) found.push_back(value);
  };
  std::ranges::for_each(roots, add);
  for (size_t next = 0; next < found.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows
    std::ranges::for_each(found[next]->operands, add);
  }
  count_work(2 * std::ssize(found));
  std::ranges::sort(found, {}, &Node::id);
  return found;
}

}  // namespace quench
