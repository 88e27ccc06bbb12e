#include "ir/graph.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "base/error.h"
#include "base/hash.h"
#include "base/limits.h"
#include "base/work.h"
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
    const Bytes& bytes = constant->tensor.bytes;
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

bool op::Constant::operator==(const Constant& other) const {
  const Bytes& mine = tensor.bytes;
  const Bytes& theirs = other.tensor.bytes;
  if (mine.size() != theirs.size()) return false;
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
  const Value value =
      intern(op::Input{static_cast<int>(inputs.size())}, dtype, std::move(shape), {});
  inputs.push_back({std::move(name), value});
  return value;
}

void Graph::record(Requirement requirement) {
  const bool is_equation = requirement.kind == Requirement::Kind::zero;
  count_work(std::ssize(requirements) / 8);
  const Expr mirror = is_equation ? -requirement.expr : requirement.expr;
  for (const Requirement& known : requirements) {
    // An assumption stays one: requirements found after it may exist only because of it.
    if (known.kind == requirement.kind && (known.expr == requirement.expr || known.expr == mirror))
      return;
  }
  requirement.origin = origin;
  requirements.push_back(std::move(requirement));
}

void Graph::require_equal(const Expr& a, const Expr& b, std::string_view what) {
  if (provably_equal(a, b)) return;
  if (provably_differ(a, b)) fail("{}, but they are {} and {}", what, a, b);
  record({Requirement::Kind::zero, a - b, false, std::string(what), {}});
}

void Graph::require_at_least(const Expr& a, const Expr& b, std::string_view what) {
  if (provably_nonnegative(a - b)) return;
  if (provably_less(a, b)) fail("{}, but {} is less than {}", what, a, b);
  record({Requirement::Kind::nonnegative, a - b, false, std::string(what), {}});
}

bool Graph::assume_equal(const Expr& a, const Expr& b) {
  if (provably_equal(a, b)) return true;
  // The hint of a size that data gives is too wild a guess to rely on.
  if (!may_assume || a.hint() != b.hint() || !ir::is_set_by_inputs(*this, a - b)) return false;
  record({Requirement::Kind::zero, a - b, true, "two sizes were taken to be equal", {}});
  return true;
}

bool Graph::assume_at_least(const Expr& a, const Expr& b) {
  if (min(a, b) == b) return true;
  if (!may_assume || a.hint() < b.hint() || !ir::is_set_by_inputs(*this, a - b)) return false;
  record(
      {Requirement::Kind::nonnegative, a - b, true, "a size was taken to be within a bound", {}});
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
