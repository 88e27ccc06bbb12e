#include <algorithm>
#include <utility>

#include "base/error.h"
#include "import/cases.h"
#include "import/formulas.h"
#include "import/operators.h"
#include "ir/symbols.h"

namespace quench::importer {
namespace {

/// The size that -1 stands for. Common factors are cancelled first, which keeps it simple.
Expr remaining_size(Shape have, const Shape& taken) {
  Shape divisors;
  for (const Expr& size : taken) {
    if (size == 0) fail("a size of -1 is ambiguous beside a size of 0");
    const auto same = std::ranges::find(have, size);
    if (same == have.end()) {
      divisors.push_back(size);
    } else {
      have.erase(same);
    }
  }
  const Expr total = product(have);
  const std::optional<Expr> exact = exact_div(total, product(divisors));
  return exact ? *exact : floor_div(total, product(divisors));
}

/// The shape that a Reshape is given. Where data gives a size, 0 and -1 are resolved before it is
/// read.
Shape wanted_shape(const OnnxNode& node) {
  ControlFlow& flow = node.flow();
  const Value x = node.input(0);
  std::vector<Value> elements = node.elements(1);
  std::vector<std::optional<Expr>> known;
  for (const Value element : elements) known.push_back(flow.known(element));
  if (std::ranges::all_of(known, &std::optional<Expr>::has_value)) return node.sizes(1);

  Value all = size_value(flow.graph, 1);
  int64_t usual_rest = x->size().hint();
  for (int axis = 0; axis < std::ssize(elements); ++axis) {
    Value& element = elements[axis];
    if (axis < x->rank() && !node.flag("allowzero")) {
      element = select(equal(element, 0), size_value(flow.graph, x->shape[axis]), element);
    }
    all = mul(all, element);
    if (const std::optional<Expr> size = flow.known(element)) {
      usual_rest = size->hint() > 0 ? usual_rest / size->hint() : 1;
    }
  }
  const Value rest = div(size_value(flow.graph, x->size()), neg(all));
  Shape shape;
  for (const Value element : elements) {
    const std::optional<Expr>& size = known[shape.size()];
    shape.push_back(size ? *size
                         : flow.measure(select(equal(element, -1), rest, element),
                                        {.hint = std::exchange(usual_rest, 1)}));
  }
  return shape;
}

/// An exporter that knows two inputs to have one size reads it from either. So a symbol that the
/// tensor does not have is taken to be the one of its own that has the same range and hint.
void assume_twins_equal(Value x, const Shape& wanted) {
  std::vector<Expr> own;
  for_each_atom(x->size(), [&](const Atom& atom) {
    if (atom.kind != Atom::Kind::symbol) return;
    const Expr symbol = Expr::symbol(atom.id, atom.range, atom.a.constant());
    if (std::ranges::find(own, symbol) == own.end()) own.push_back(symbol);
  });
  for (const Expr& size : wanted) {
    const Atom* atom = size.as_atom();
    if (atom == nullptr || atom->kind != Atom::Kind::symbol || std::ranges::count(own, size) > 0) {
      continue;
    }
    const auto is_twin = [&](const Expr& symbol) {
      return symbol.hint() == size.hint() && symbol.range().min == size.range().min &&
             symbol.range().max == size.range().max && std::ranges::count(wanted, symbol) == 0;
    };
    if (std::ranges::count_if(own, is_twin) == 1) {
      x->graph->assume_equal(size, *std::ranges::find_if(own, is_twin));
    }
  }
}

Value reshape_node(const OnnxNode& node) {
  const Value x = node.input(0);
  Shape shape = wanted_shape(node);
  assume_twins_equal(x, shape);
  std::optional<int> inferred;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == -1) {
      if (inferred) fail("only one size may be -1, but the shape is {}", to_string(shape));
      inferred = axis;
    } else if (shape[axis] == 0 && !node.flag("allowzero")) {
      shape[axis] = x->shape[resolve_axis(axis, x->rank())];
    } else {
      // A dynamic size is taken literally. Were it meant as 0 or -1, a requirement would fail.
      node.graph().require_at_least(shape[axis], 0, "a size may not be negative");
    }
  }
  if (inferred) {
    shape[*inferred] = remaining_size(
        x->shape, joined({part_of(shape, 0, *inferred), part_of(shape, *inferred + 1)}));
  }
  return reshape(x, shape);
}

Value flatten_node(const OnnxNode& node) {
  const Value x = node.input(0);
  const int axis = node.integer("axis", 1) == x->rank() ? x->rank() : node.axis(x->rank(), 1);
  return reshape(x, {product(part_of(x->shape, 0, axis)), product(part_of(x->shape, axis))});
}

Item without_axis(Item x, int axis) {
  x.tensor->graph->require_equal(x.tensor->shape[axis], 1, "a squeezed axis must have the size 1");
  x.tensor = pick(x.tensor, axis, 0);
  return x;
}

/// The rank depends on which dynamic sizes are 1.
Item without_unit_axes(ControlFlow& flow, Item x) {
  const Shape shape = x.as_tensor()->shape;
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) {
    const Expr& size = shape[axis];
    // A length that no profile bounds is seldom 1, and each case costs kernels.
    if (is_open_ended(size) && flow.graph.assume_at_least(size, 2)) continue;
    x = for_each_case(flow, {x}, [&](const Items& kept) {
      const auto squeezed = [&] { return Items{without_axis(kept[0], axis)}; };
      return choose(flow, is_one(size), squeezed, [&] { return kept; });
    })[0];
  }
  return x;
}

Item squeeze(const OnnxNode& node) {
  const std::optional<Dims> listed = node.integers_from("axes", 1);
  Item x = node.item(0);
  if (!listed || listed->empty()) return without_unit_axes(node.flow(), x);
  std::vector<int> axes = resolve_axes(*listed, x.as_tensor()->rank());
  std::ranges::sort(axes, std::greater());
  for (const int axis : axes) x = without_axis(x, axis);
  return x;
}

Value unsqueeze_node(const OnnxNode& node) {
  Value x = node.input(0);
  const Dims listed = node.has("axes") ? node.integers("axes") : node.known_integers(1);
  std::vector<int> axes = resolve_axes(listed, x->rank() + static_cast<int>(listed.size()));
  std::ranges::sort(axes);
  for (const int axis : axes) x = unsqueeze(x, axis);
  return x;
}

Value transpose_node(const OnnxNode& node) {
  const Value x = node.input(0);
  if (node.has("perm")) return transpose(x, resolve_axes(node.integers("perm"), x->rank()));
  const std::vector<int> axes = axes_between(0, x->rank());
  return transpose(x, {axes.rbegin(), axes.rend()});
}

Value expand(const OnnxNode& node) {
  const Shape shape = node.sizes(1);
  for (const Expr& size : shape)
    node.graph().require_at_least(size, 0, "a size may not be negative");
  return broadcast_to(node.input(0), broadcast_shapes(node.graph(), node.input(0)->shape, shape));
}

Value tile(const OnnxNode& node) {
  const Shape repeats = node.sizes(1);
  const Value x = node.input_of_rank(0, static_cast<int>(repeats.size()));
  Shape shape;
  Index index;
  for (int axis = 0; axis < x->rank(); ++axis) {
    node.graph().require_at_least(repeats[axis], 0, "a number of repeats may not be negative");
    shape.push_back(x->shape[axis] * repeats[axis]);
    index.push_back(x->shape[axis] == 0 ? 0
                                        : mod(Expr::variable(axis, shape[axis]), x->shape[axis]));
  }
  return reindex(x, shape, index);
}

/// A part's offset is the sum of all the sizes before it. Where many are dynamic, the parts are
/// joined in groups, each with a symbol for its size.
Value concat_node(const OnnxNode& node) {
  constexpr int64_t most_terms = 64;
  const int axis = node.axis(node.input(0)->rank());
  std::vector<Value> parts = node.inputs();
  while (true) {
    std::vector<Value> groups;
    std::vector<Value> group;
    Expr size = 0;
    for (const Value part : parts) {
      group.push_back(part);
      if (axis < part->rank()) size = size + part->shape[axis];
      if (std::ssize(size.terms()) <= most_terms) continue;
      groups.push_back(node.flow().abbreviate(concat(std::exchange(group, {}), axis), most_terms));
      size = 0;
    }
    if (groups.empty()) return concat(parts, axis);
    groups.insert(groups.end(), group.begin(), group.end());
    parts = std::move(groups);
  }
}

int64_t block_size(const OnnxNode& node) {
  const int64_t block = node.integer("blocksize");
  if (block < 1) fail("the block size must be positive, but it is {}", block);
  return block;
}

Value depth_to_space(const OnnxNode& node) {
  const Value x = node.input_of_rank(0, 4);
  const Expr block = block_size(node);
  const Expr depth = floor_div(x->shape[1], block * block);
  const Value blocks = node.choice("mode", {"DCR", "CRD"}) == "DCR"
                           ? transpose(split_axis(x, 1, {block, block, depth}), {0, 3, 4, 1, 5, 2})
                           : transpose(split_axis(x, 1, {depth, block, block}), {0, 1, 4, 2, 5, 3});
  return reshape(blocks, {x->shape[0], depth, x->shape[2] * block, x->shape[3] * block});
}

Value space_to_depth(const OnnxNode& node) {
  const Value x = node.input_of_rank(0, 4);
  const Expr block = block_size(node);
  const Value blocks = reshape(x, {x->shape[0], x->shape[1], floor_div(x->shape[2], block), block,
                                   floor_div(x->shape[3], block), block});
  return merge_axes(node.choice("mode", {"DCR", "CRD"}) == "DCR"
                        ? transpose(blocks, {0, 3, 5, 1, 2, 4})
                        : transpose(blocks, {0, 1, 3, 5, 2, 4}),
                    1, 4);
}

}  // namespace

Operators reshaping_operators() {
  return {
      {"Concat", concat_node, Types::moved},
      {"DepthToSpace", depth_to_space},
      {"Expand", expand, Types::moved},
      {"Flatten", flatten_node, Types::moved},
      {"Reshape", reshape_node, Types::moved},
      {"SpaceToDepth", space_to_depth},
      {"Squeeze", squeeze, Types::moved},
      {"Tile", tile},
      {"Transpose", transpose_node, Types::moved},
      {"Unsqueeze", unsqueeze_node, Types::moved},
  };
}

}  // namespace quench::importer
