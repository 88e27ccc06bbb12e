#pragma once

#include <cmath>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "base/hash.h"
#include "ir/graph.h"

/// How a build's constants follow from the model's weights, and what it took for granted of them.
///
/// A constant that depends on weights has a *recipe*: a node of a second graph, whose inputs are
/// the weights. Folding extends the recipe. Code that decides something from a constant's elements
/// either asks a RangeTest, which a refit asks again, or reads them, which *pins* the weights
/// behind it. New values for a pinned weight need a new build.
namespace quench::ir {

/// Sees a tensor as [outer, groups, the rest], and compares the greatest magnitude of each group
/// with a range.
struct RangeTest {
  double low = 0;
  double high = INFINITY;
  int64_t groups = 1;
  int64_t outer = 1;
  bool zero_is_below = false;
  bool non_finite_is_above = false;  ///< Else such elements are ignored. Needs groups of one.

  // NOLINTNEXTLINE(modernize-use-nullptr): it sees the 0 of the generated comparison.
  auto operator<=>(const RangeTest&) const = default;
};

/// Whether some group is outside the range, on each side.
struct RangeAnswer {
  bool below = false;
  bool above = false;

  bool is_within() const { return !below && !above; }
  bool operator==(const RangeAnswer&) const = default;
};

/// The graph of the recipes. An input's position is that of a weight among the initializers.
class Recipes : public Graph {
 public:
  using Question = std::pair<Value, RangeTest>;

  Recipes();

  Value weight(int position, DType dtype, const Dims& dims);
  /// A constant that is no weight, with memory of its own.
  Value literal(const Tensor& tensor);

  std::set<int> pinned;
  std::map<Question, RangeAnswer> answers;

 private:
  friend Digest identity_of(Value recipe);

  uint64_t serial_;
  std::map<Digest, Bytes> literals_;
};

/// Differs between any two recipes of the process.
Digest identity_of(Value recipe);
/// The positions of the weights that these read, ascending.
std::vector<int> weights_behind(const std::vector<Value>& recipes);
/// Pins the weights that a fixed value, or a recipe, is made of.
void pin_value(Value fixed);
void pin_recipe(Value recipe);

/// For each fixed value, its recipe; null if it depends on no weight.
std::vector<Value> recipes_of(const std::vector<Value>& fixed);
/// A constant with a recipe, which may be null. Rewrites are free to use that all of a constant's
/// elements are equal, so such a one is pinned and has no recipe.
Value derived_constant(Graph& graph, Tensor tensor, Value recipe);
/// The constant that a fixed value comes to, by the reference evaluator.
Value folded(Value fixed);

RangeAnswer test_range(const Tensor& tensor, const RangeTest& test);
/// The same of a fixed value. The question and its answer are kept with its recipe.
RangeAnswer test_range(Value fixed, const RangeTest& test);
/// A question with the same answer, about a recipe that has few elements.
Recipes::Question summarised(const Recipes::Question& question);

}  // namespace quench::ir
