#include "cpu/tiles/chaining.h"

#include <utility>

namespace quench::cpu {
namespace {

using Kind = TileOp::Kind;
using Op = Link::Op;

/// For each op, how often the live ones among those that `counts` picks read it.
std::vector<int> count_uses(const TileProgram& program, bool (*counts)(const TileOp&)) {
  std::vector<int> uses(program.ops.size());
  std::vector<bool> is_live(program.ops.size());
  for (size_t i = program.ops.size(); i-- > 0;) {
    const TileOp& op = program.ops[i];
    if (!is_live[i] && op.kind != Kind::store) continue;
    for (const int input : program.inputs_of(op)) {
      is_live[input] = true;
      if (counts(op)) ++uses[input];
    }
  }
  return uses;
}

/// The same operation with the result so far as its second operand, where there is one.
std::optional<Op> reversed(Op op) {
  if (op == Op::add || op == Op::multiply) return op;
  if (op == Op::subtract) return Op::subtract_from;
  return op == Op::keep_if ? std::optional(Op::keep_unless) : std::nullopt;
}

class Chainer {
 public:
  explicit Chainer(TileProgram& program)
      : program_(program), uses_(count_uses(program, [](const TileOp&) { return true; })) {}

  void join(size_t index) {
    TileOp& op = program_.ops[index];
    const bool is_dead = uses_[index] == 0 && op.kind != Kind::store;
    if (is_dead || op.axes != program_.all_axes()) return;
    if (op.kind == Kind::store && op.map == nullptr) {
      const TileOp& value = program_.ops[op.operands[0]];
      const bool is_copy = value.kind == Kind::load && value.width == sizeof(float);
      if (length_of(op.operands[0]) == 0 && !is_copy) return;
      op.links = links_to(op.operands[0]);
    } else if (op.link == Op::load_i8 || op.link == Op::load_u8) {
      // Codes that were just made are still floats.
      const bool continues =
          length_of(op.operands[0]) > 0 &&
          (program_.ops[op.operands[0]].to == DType::i8) == (op.link == Op::load_i8);
      op.links =
          continues ? links_to(op.operands[0]) : std::vector<Link>{{*op.link, op.operands[0]}};
    } else if (op.link) {
      op.links = links_of(op);
    } else {
      return;
    }
    if (op.kind != Kind::store) op.kind = Kind::chain;
    op.operands = {-1, -1, -1};
  }

 private:
  /// Of the links that the op's reader can take over.
  size_t length_of(int op) const {
    return op >= 0 && uses_[op] == 1 ? program_.ops[op].links.size() : 0;
  }

  std::vector<Link> links_to(int op) {
    if (length_of(op) == 0) return {{Op::load, op}};
    return std::exchange(program_.ops[op].links, {});
  }

  std::vector<Link> links_of(const TileOp& op) {
    const bool selects = op.link == Op::keep_if;
    int first = op.operands[selects ? 1 : 0];
    Link link = {op.link.value_or(Op::load), op.operands[selects ? 2 : 1],
                 selects ? op.operands[0] : -1};
    const std::optional<Op> other_way = reversed(link.op);
    if (other_way && length_of(link.operand) > length_of(first)) {
      link.op = *other_way;
      std::swap(first, link.operand);
    }
    std::vector<Link> links = links_to(first);
    links.push_back(link);
    return links;
  }

  TileProgram& program_;
  std::vector<int> uses_;
};

}  // namespace

void form_chains(TileProgram& program) {
  Chainer chainer(program);
  for (size_t i = 0; i < program.ops.size(); ++i) chainer.join(i);

  const std::vector<int> plain_uses =
      count_uses(program, [](const TileOp& op) { return op.links.empty(); });
  for (size_t i = 0; i < program.ops.size(); ++i) {
    TileOp& op = program.ops[i];
    op.is_read_in_place =
        op.kind == Kind::load && op.axes == program.all_axes() && plain_uses[i] == 0;
  }
}

}  // namespace quench::cpu
