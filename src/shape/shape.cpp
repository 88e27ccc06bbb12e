#include "shape/shape.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace quench {
namespace {

/// A digit, and the size of the low part to cut off it.
struct Cut {
  int digit = 0;
  Expr low_size;
  Expr high_size;
};

std::optional<Cut> find_cut(const Shape& sizes, const Expr& address) {
  std::optional<Cut> cut;
  for_each_atom(address, [&](const Atom& atom) {
    if (cut || (atom.kind != Atom::Kind::floor_div && atom.kind != Atom::Kind::mod)) return;
    const Atom* divided = atom.a.as_atom();
    if (divided == nullptr || divided->kind != Atom::Kind::variable || atom.b.has_variables()) {
      return;
    }
    const auto high_size = exact_div(sizes[divided->id], atom.b);
    if (high_size && *high_size != 1) cut = Cut{divided->id, atom.b, *high_size};
  });
  return cut;
}

Index coarse_index(const Digits& digits, size_t rank) {
  Index index(rank);
  const Index variables = variables_over(digits.sizes);
  for (size_t i = 0; i < variables.size(); ++i) {
    Expr& coordinate = index[digits.axis[i]];
    coordinate = coordinate * digits.sizes[i] + variables[i];
  }
  return index;
}

/// How far the address moves, typically, for each step of each variable. One that it does not use
/// takes the figure of its outer neighbour, and so stays beside it.
std::vector<double> typical_strides(const Shape& sizes, const Expr& address) {
  std::vector<double> strides;
  for (size_t digit = 0; digit < sizes.size(); ++digit) {
    const auto stride_to = [&](int64_t steps) {
      Dims point(sizes.size());
      point[digit] = steps;
      return std::abs(static_cast<double>(address.hint(point) - address.hint())) /
             static_cast<double>(steps);
    };
    const double stride =
        std::max(stride_to(1), stride_to(std::max<int64_t>(sizes[digit].hint() - 1, 1)));
    const double outer = digit == 0 ? std::numeric_limits<double>::infinity() : strides.back();
    strides.push_back(stride > 0 ? stride : outer);
  }
  return strides;
}

}  // namespace

Shape to_shape(const Dims& dims) { return {dims.begin(), dims.end()}; }

std::optional<Dims> static_dims(const Shape& shape) {
  Dims dims;
  for (const Expr& size : shape) {
    if (!size.is_constant()) return std::nullopt;
    dims.push_back(size.constant());
  }
  return dims;
}

Dims evaluate(const Shape& shape, std::span<const int64_t> symbols) {
  Dims dims;
  dims.reserve(shape.size());
  for (const Expr& size : shape) dims.push_back(size.evaluate(symbols));
  return dims;
}

Expr product(std::span<const Expr> sizes) {
  Expr result = 1;
  for (const Expr& size : sizes) result = result * size;
  return result;
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const Expr& size : shape) text += (text.empty() ? "" : ",") + to_string(size);
  return "[" + text + "]";
}

Index variables_over(const Shape& shape, int first) {
  Index index;
  index.reserve(shape.size());
  for (const Expr& size : shape) index.push_back(Expr::variable(first++, size));
  return index;
}

std::vector<Expr> substitute(const std::vector<Expr>& list, std::span<const Expr> values) {
  std::vector<Expr> result;
  result.reserve(list.size());
  for (const Expr& item : list) result.push_back(join_digits(substitute(item, values)));
  return result;
}

Expr flatten(const Index& index, const Shape& shape) {
  Expr position;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    position = join_digits(position * shape[axis] + index[axis]);
  }
  return position;
}

Index unflatten(const Expr& position, const Shape& shape) {
  Index index(shape.size());
  const auto first = std::ranges::find_if(shape, [](const Expr& size) { return size != 1; });
  const auto outermost = first - shape.begin();
  Expr rest = position;
  for (auto axis = std::ssize(shape) - 1; axis >= outermost; --axis) {
    index[axis] = axis == outermost ? rest : mod(rest, shape[axis]);
    if (axis > outermost) rest = floor_div(rest, shape[axis]);
  }
  return index;
}

void add_condition(Guard& guard, const Expr& condition) {
  if (provably_nonnegative(condition)) return;
  for (Expr& known : guard) {
    if (known.with_constant(0) == condition.with_constant(0)) {
      if (condition.constant() < known.constant()) known = condition;
      return;
    }
  }
  guard.push_back(condition);
}

void add_bounds(Guard& guard, const Expr& coordinate, const Expr& size) {
  add_condition(guard, coordinate);
  add_condition(guard, size - coordinate - 1);
}

Digits split_into_digits(const Shape& shape, const std::vector<Expr>& addresses) {
  Digits digits;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    digits.sizes.push_back(shape[axis]);
    digits.axis.push_back(static_cast<int>(axis));
  }
  digits.index = coarse_index(digits, shape.size());
  // Bounds the work where the simplifier cannot make use of a cut.
  constexpr size_t most_digits = 24;
  for (const Expr& address : addresses) {
    while (digits.sizes.size() < most_digits) {
      const auto cut = find_cut(digits.sizes, join_digits(substitute(address, digits.index)));
      if (!cut) break;
      digits.sizes[cut->digit] = cut->low_size;
      digits.sizes.insert(digits.sizes.begin() + cut->digit, cut->high_size);
      digits.axis.insert(digits.axis.begin() + cut->digit, int{digits.axis[cut->digit]});
      digits.index = coarse_index(digits, shape.size());
    }
  }
  return digits;
}

Traversal memory_order(const Shape& shape, const Expr& address) {
  const Digits digits = split_into_digits(shape, {address});
  const std::vector<double> strides =
      typical_strides(digits.sizes, substitute(address, digits.index));
  std::vector<size_t> order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t a, size_t b) { return strides[a] > strides[b]; });

  Traversal traversal{{}, Index(shape.size()), {}};
  const Index coarse = variables_over(shape);
  for (size_t next = 0; next < order.size();) {
    // Digits of one axis that are still neighbours join again.
    const int axis = digits.axis[order[next]];
    const size_t first = order[next];
    size_t end = first;
    for (; next < order.size() && order[next] == end && digits.axis[end] == axis; ++next) ++end;
    const Expr size = product(std::span(digits.sizes).subspan(first, end - first));
    Expr weight = 1;
    for (; end < order.size() && digits.axis[end] == axis; ++end) {
      weight = weight * digits.sizes[end];
    }
    const Expr variable = Expr::variable(static_cast<int>(traversal.sizes.size()), size);
    const bool outermost = first == 0 || digits.axis[first - 1] != axis;
    const Expr above = floor_div(coarse[axis], weight);
    traversal.sizes.push_back(size);
    traversal.index[axis] = traversal.index[axis] + variable * weight;
    traversal.inverse.push_back(outermost ? above : mod(above, size));
  }
  return traversal;
}

}  // namespace quench
