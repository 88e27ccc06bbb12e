#pragma once

#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <variant>
#include <vector>

#include "base/device_function.h"
#include "ir/graph.h"
#include "ir/index_faults.h"

/// What a graph alone cannot say: sizes that data gives, branches and loops.
///
/// All the nodes stay in one graph, and actions stand beside it. An action reads values, sets
/// symbols, and fills placeholders: op::Input nodes whose positions follow the graph's own inputs.
namespace quench {

inline constexpr int64_t largest_size = std::numeric_limits<int32_t>::max();

using HostFunction = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

/// Makes an integer of a small tensor. It may throw Error.
using Reading = std::function<int64_t(const Tensor&)>;

/// What is known beforehand of an integer that a run will find.
struct Expectation {
  Range range = {0, largest_size};
  int64_t hint = 128;
  std::optional<Expr> limit;  ///< A tighter upper bound than the range's.
  bool saturates = false;     ///< Otherwise a value outside the range is an error.
  bool counts_data = false;   ///< If so, it makes no input a shape input, however short that is.

  static Expectation up_to(const Expr& limit);
  /// May be negative or vast, as the end of a slice is.
  static Expectation offset(int64_t hint) {
    return {{-largest_size, largest_size}, hint, {}, true};
  }
};

/// An axis of a placeholder whose size, a symbol, is set by the tensor that fills it.
struct OpenAxis {
  int axis = 0;
  int symbol = 0;
};

struct Action;

/// What runs as a whole or not at all: the model, a side of a branch, or a loop's body.
struct Block {
  int id = 0;
  int symbols_before = 0;  ///< Those with lower ids are set when it starts.
  std::vector<Action> actions;
  std::vector<Requirement> requirements;
  std::vector<Value> results;
  std::vector<Value> faults;  ///< The codes of the index checks that no action has taken.
};

namespace action {

struct Measure {
  Value value = nullptr;  ///< One i64, unless there is a reading.
  int symbol = 0;
  bool saturates = false;
  bool on_host = false;  ///< A little arithmetic on sizes and shape inputs, which needs no kernel.
  Reading reading;
};

struct Call {
  HostFunction function;
  std::vector<Value> operands;
  std::vector<Value> results;
  DeviceFunctionFactory device_function;  ///< In place of `function`.
};

struct Branch {
  Expr condition;
  Block yes;
  Block no;
  std::vector<Value> results;
};

struct Loop {
  Expr limit;
  Expr goes_on;     ///< After a trip.
  int counter = 0;  ///< The symbol that numbers the current trip.
  int count = 0;    ///< The symbol for the number of trips made.
  std::vector<Value> first_state;
  std::vector<Value> state;
  std::vector<Value> stacks;
  Block body;  ///< Its results are the next state, then a layer for each stack.
  /// By state: whether it only grows along its first axis. The result is then what is appended.
  std::vector<bool> grows;
  Value enters = nullptr;  ///< If set, one i64. No trip is made if it is 0.
};

}  // namespace action

struct Action {
  std::variant<action::Measure, action::Call, action::Branch, action::Loop> what;
  OriginPtr origin;
  int symbols_after = 0;  ///< Those with lower ids are set when it ends.
  /// The codes of the index checks before it, lest it fail on what a bad index gave.
  std::vector<Value> faults;
};

/// A graph, and the builder of its actions.
class ControlFlow {
 public:
  static constexpr int64_t long_formula = 256;

  Graph graph;

  /// An integer tensor of one element, as an expression. It is read during the run if it must be.
  Expr measure(Value value, const Expectation& expected = {});
  /// The same, if that needs no new action.
  std::optional<Expr> known(Value value) const;
  /// The same for a function of the value that the primitives cannot express.
  Expr measure(Value value, const Reading& reading, const Expectation& expected);
  /// A symbol in place of an intricate size, to keep later indices simple. One that the inputs'
  /// shapes give is worth keeping as a formula until that has more than `most_atoms`.
  Expr abbreviate(const Expr& size, int64_t most_atoms = long_formula);
  /// The same for each size of a tensor that is such a formula.
  Value abbreviate(Value x, int64_t most_atoms = long_formula);

  struct ResultType {
    DType dtype = DType::f32;
    std::vector<std::variant<Expr, Expectation>> shape;
  };
  /// For what is too sequential to be a kernel. The function runs on host copies of the operands.
  std::vector<Value> call(HostFunction function, const std::vector<Value>& operands,
                          const std::vector<ResultType>& types);
  /// For code that works on device memory itself. The types' sizes must all be expressions.
  std::vector<Value> call_on_device(DeviceFunctionFactory function,
                                    const std::vector<Value>& operands,
                                    const std::vector<ResultType>& types);

  /// What `build` adds, kept apart. A block that is then dropped leaves no trace.
  Block record(const std::function<std::vector<Value>()>& build);
  /// Goes on with a recorded block, and gives it new results.
  void extend(Block& block, const std::function<std::vector<Value>()>& build);
  /// Adds the block's requirements and index checks to the current one.
  void add_checks(const Block& block);
  /// Makes a recorded block part of the current one, and gives its results.
  std::vector<Value> adopt(Block block);
  /// The results of the two sides must agree in type and rank.
  std::vector<Value> branch(const Expr& condition, Block yes, Block no);

  struct Trip {
    std::vector<Value> state;
    std::vector<Value> layers;  ///< The loop gives those of all its trips, along a new first axis.
    Expr goes_on = 1;
  };
  using Body = std::function<Trip(const Expr& trip, const std::vector<Value>& state)>;
  /// Up to `limit` trips. The state's sizes may change. `body` may be called several times.
  /// `enters`, if set, is a boolean that data decides. If it is false, no trip is made.
  Trip repeat(const Expr& limit, const std::vector<Value>& state, const Body& body,
              Value enters = nullptr);

  /// Whether a block is being recorded, which a run may pass over.
  bool is_in_block() const { return current_.id != 0; }
  /// Has each run that comes here report an index that is not valid. See ir/index_faults.h.
  void check_indices(IndexCheck check, Value indices, Value is_valid);
  /// The placeholder for the run's RandomState.
  Value random_state();

  // For ir/host_program.h.

  struct Placeholder {
    Value value = nullptr;
    std::vector<OpenAxis> open_axes;
  };
  /// The model's actions. Its requirements and results are the graph's.
  const std::vector<Action>& actions() const { return current_.actions; }
  const std::vector<Value>& faults() const { return current_.faults; }
  const std::vector<IndexCheck>& index_checks() const { return index_checks_; }
  struct Randomness {
    Value state = nullptr;
    Value next_state = nullptr;
  };
  const std::optional<Randomness>& randomness() const { return randomness_; }
  const std::vector<Placeholder>& placeholders() const { return placeholders_; }
  const std::map<int, Expr>& limits() const { return limits_; }  ///< By symbol.
  /// The id of the block in which the node was first made. The model's is 0.
  int block_of(Value node) const;

 private:
  using Measured = std::map<std::pair<Value, bool>, Expr>;  ///< By value and `saturates`.

  int symbol_count() const { return static_cast<int>(graph.symbols.size()); }
  Expr add_symbol(const Expectation& expected);
  Value add_placeholder(const ResultType& type);
  Expr add_measure(Value value, const Reading& reading, Expectation expected);
  std::vector<Value> take_common_fronts(Block& yes, Block& no);
  void add(decltype(Action::what) what);
  void note_new_nodes() { blocks_of_nodes_.resize(graph.node_count(), current_.id); }
  std::vector<Value> add_stacks(const std::vector<Value>& layers, const Expr& count, int first_own);

  Block current_;
  int block_count_ = 1;
  Measured measured_;
  std::vector<Placeholder> placeholders_;
  std::map<int, Expr> limits_;
  std::vector<int> blocks_of_nodes_;
  std::vector<IndexCheck> index_checks_;
  std::set<std::pair<int, Value>> checked_;  ///< By block, each `is_valid` that has a check.
  std::optional<Randomness> randomness_;
};

/// The value of a measurement that is `on_host`. `input` gives the model's input at a position.
Tensor evaluate_on_host(Value value, std::span<const int64_t> symbols,
                        const std::function<Tensor(int position)>& input);
/// What the reading makes of the tensor or, without one, its first element.
int64_t read_integer(const Tensor& tensor, const Reading& reading);

}  // namespace quench
