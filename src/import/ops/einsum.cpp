#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "import/formulas.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

/// A label for each axis. Those under an ellipsis are below '0', and count down from its end.
using Labels = std::string;

struct Factor {
  Value value;
  Labels labels;

  Expr size_of(char label) const { return value->shape[labels.find(label)]; }
};

bool has(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

/// Those of `labels` that are in `set` or, if `inside` is false, that are not.
Labels filtered(Labels labels, const Labels& set, bool inside) {
  std::erase_if(labels, [&](char label) { return has(set, label) != inside; });
  return labels;
}

Labels ellipsis_labels(int64_t count) {
  if (count < 0 || count >= '0') fail("a term of the equation does not fit its operand's rank");
  Labels labels;
  for (; count > 0; --count) labels += static_cast<char>('0' - count);
  return labels;
}

Labels parse_term(std::string term, int64_t ellipsis_rank) {
  const size_t dots = term.find("...");
  if (dots != std::string::npos) term.erase(dots, 3);
  if (!std::ranges::all_of(term, [](unsigned char letter) { return std::isalpha(letter) != 0; })) {
    fail("a term of the equation may have only letters and one ellipsis");
  }
  return dots == std::string::npos ? term : term.insert(dots, ellipsis_labels(ellipsis_rank));
}

/// The factor with one axis for each of `labels`. A label that it has twice gives the diagonal,
/// and one that it lacks an axis of size 1.
Factor arranged(const Factor& factor, const Labels& labels) {
  Shape shape;
  for (const char label : labels)
    shape.push_back(has(factor.labels, label) ? factor.size_of(label) : 1);
  const Index at = variables_over(shape);
  Index index;
  for (size_t axis = 0; axis < factor.labels.size(); ++axis) {
    const size_t place = labels.find(factor.labels[axis]);
    factor.value->graph->require_equal(factor.value->shape[axis], shape[place],
                                       "axes with the same label must have the same size");
    index.push_back(at[place]);
  }
  return {reindex(factor.value, shape, index), labels};
}

Labels distinct(const Labels& labels) {
  Labels result;
  for (const char label : labels) {
    if (!has(result, label)) result += label;
  }
  return result;
}

/// Sums over the labels that are not needed.
Factor summed(const Factor& factor, const Labels& needed) {
  const Labels all = distinct(factor.labels);
  const Labels kept = filtered(all, needed, true);
  const Value x = arranged(factor, kept + filtered(all, needed, false)).value;
  return {sum(x, axes_between(static_cast<int>(kept.size()), x->rank()), false), kept};
}

Factor contract(Factor a, Factor b, const Labels& needed) {
  a = summed(a, needed + b.labels);
  b = summed(b, needed + a.labels);
  const Labels shared = filtered(a.labels, b.labels, true);
  const Labels batch = filtered(shared, needed, true);
  const Labels inner = filtered(shared, needed, false);
  const Labels rows = filtered(a.labels, shared, false);
  const Labels columns = filtered(b.labels, shared, false);
  const Labels result = batch + rows + columns;
  const auto broadcasts = [&](char label) {
    return a.size_of(label) == 1 || b.size_of(label) == 1;
  };
  if (inner.empty() || std::ranges::any_of(inner, broadcasts)) {
    return summed(
        {mul(arranged(a, result + inner).value, arranged(b, result + inner).value), result + inner},
        result);
  }
  const int first = static_cast<int>(batch.size());
  const auto as_matrices = [&](const Factor& factor, const Labels& own) {
    const Value x = arranged(factor, batch + own + inner).value;
    const int middle = first + static_cast<int>(own.size());
    return merge_axes(merge_axes(x, middle, x->rank()), first, middle);
  };
  const Value y = matmul_transposed(as_matrices(a, rows), as_matrices(b, columns));
  Shape shape = part_of(y->shape, 0, first);
  for (const char label : rows) shape.push_back(a.size_of(label));
  for (const char label : columns) shape.push_back(b.size_of(label));
  return {reshape(y, shape), result};
}

std::vector<Factor> parse_factors(std::string terms, const std::vector<Value>& inputs) {
  if (std::ranges::count(terms, ',') + 1 != std::ssize(inputs))
    fail("the equation must have a term for each of the {} inputs", inputs.size());
  std::vector<Factor> factors;
  for (const Value x : inputs) {
    const std::string term = terms.substr(0, terms.find(','));
    terms.erase(0, term.size() + 1);
    factors.push_back({x, parse_term(term, x->rank() - (std::ssize(term) - 3))});
    if (std::ssize(factors.back().labels) != x->rank())
      fail("the term \"{}\" does not fit an input with {} axes", term, x->rank());
  }
  return factors;
}

/// Without an arrow, the result has the ellipsis, then the letters that occur once, in order.
Labels result_labels(const std::string& equation, size_t arrow,
                     const std::vector<Factor>& factors) {
  Labels all;
  for (const Factor& factor : factors) all += factor.labels;
  std::ranges::sort(all);
  Labels labels = distinct(all);
  if (arrow == std::string::npos) {
    std::erase_if(labels,
                  [&](char label) { return label > '0' && std::ranges::count(all, label) > 1; });
    return labels;
  }
  labels = parse_term(equation.substr(arrow + 2),
                      std::ranges::count_if(labels, [](char label) { return label < '0'; }));
  if (distinct(filtered(labels, all, true)) != labels)
    fail("the result's labels must be distinct, and occur in an input");
  return labels;
}

Value einsum(const OnnxNode& node) {
  std::string equation = node.text("equation");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::vector<Factor> factors = parse_factors(equation.substr(0, arrow), node.inputs());
  const Labels result = result_labels(equation, arrow, factors);
  Factor total = factors.front();
  for (size_t next = 1; next < factors.size(); ++next) {
    Labels needed = result;
    for (size_t later = next + 1; later < factors.size(); ++later) needed += factors[later].labels;
    total = contract(total, factors[next], needed);
  }
  return arranged(summed(total, result), result).value;
}

}  // namespace

Operators einsum_operators() { return {{"Einsum", einsum}}; }

}  // namespace quench::importer
