#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/control_flow.h"

/// A flow cut into segments, which are plain graphs, and the steps that the host takes between
/// them. Tensors pass from one to another in numbered slots, of which the inputs are the first.
namespace quench::host {

struct Slot {
  DType dtype = DType::f32;
  Shape shape;
  std::vector<OpenAxis> open_axes;
};

/// A segment or, if it has either kind of function, a call.
struct Part {
  std::vector<int> inputs;
  std::vector<int> outputs;
  HostFunction function;
  OriginPtr origin;
  /// Whether the segment has one more input and one more output, both the run's FaultRecord.
  bool checks_indices = false;
  DeviceFunctionFactory device_function;

  bool is_call() const { return function || device_function; }
};

struct Statement;
using Statements = std::vector<Statement>;

struct Run {
  int part = 0;
};

/// Sets a symbol from a slot, or else from the output of a formula. See action::Measure.
struct Measure {
  int symbol = 0;
  bool saturates = false;
  int slot = 0;
  std::shared_ptr<const Graph> formula;
  Reading reading;
  OriginPtr origin;
};

struct Check {
  Requirement requirement;
};

/// The slots `from` are spent afterwards.
struct Move {
  std::vector<int> from;
  std::vector<int> to;
};

struct Branch {
  Expr condition;
  Statements yes;
  Statements no;
};

/// See action::Loop.
struct Loop {
  Expr limit;
  Expr goes_on;
  int counter = 0;
  int count = 0;
  Statements body;
  Move carry;
  Move append;  ///< Along the first axis.
  std::vector<int> layers;
  std::vector<int> stacks;
  OriginPtr origin;
  std::optional<int> enters;  ///< A slot.

  /// What makes up a body that is one segment, whose shapes are the same on every trip, so
  /// that it does not read what the loop appends to. Its other statements are checks. The device
  /// can go through such a loop by itself.
  struct Steady {
    int part = 0;
    std::optional<int> goes_on;  ///< The slot from which that is measured, if it is.
  };
  std::optional<Steady> steady;
};

struct Statement {
  std::variant<Run, Measure, Check, Move, Branch, Loop> what;
};

struct HostProgram {
  std::vector<Expr> symbols;
  std::vector<Slot> slots;
  /// The last is in no step. It runs after them all, and its first outputs are the model's.
  std::vector<Part> parts;
  Statements steps;

  int input_symbols = 0;       ///< How many the inputs' shapes set. They come first.
  std::map<int, Expr> limits;  ///< Upper bounds for some of the others.
  /// By symbol: whether the inputs' shapes and the shape inputs' values are enough to set it.
  std::vector<bool> foreseeable;
  std::vector<bool> shape_inputs;  ///< By input.

  std::vector<IndexCheck> index_checks;
  /// If the model draws random numbers: the slots of the RandomState, and of the one after it.
  struct Randomness {
    int state = 0;
    int next_state = 0;
  };
  std::optional<Randomness> randomness;

  int last_part() const { return static_cast<int>(parts.size()) - 1; }
  /// Whether some part takes that slot.
  bool kernels_read(int slot) const;

  /// Gives the content of a slot, in host memory.
  using Fetch = std::function<Tensor(int slot)>;
  /// Throws Error if the value is outside the symbol's range.
  void set(int symbol, int64_t value, std::span<int64_t> values, const OriginPtr& origin) const;
  void measure(const Measure& step, std::span<int64_t> values, const Fetch& fetch) const;
  /// Sets and checks the foreseeable symbols. Only shape inputs are fetched.
  void foresee(std::span<int64_t> values, const Fetch& fetch) const;

  // In these, `foreseen` says whether the foreseeable symbols are set.
  bool is_set_before_running(const Expr& size, bool foreseen) const;
  std::optional<int64_t> upper_bound(const Expr& size, std::span<const int64_t> values,
                                     bool foreseen) const;
};

std::string to_string(const HostProgram& host_program);

struct Segment {
  std::shared_ptr<Graph> graph;  ///< Null for a call on the host.
  /// Whether the hints meet the requirements that it relies on. Else it must not run at them.
  bool runs_at_hints = true;
  /// Whether it always runs, and at sizes that the inputs' shapes give.
  bool follows_inputs = true;
  bool is_steady_body = false;  ///< See Loop::Steady.
};

struct Pieces {
  HostProgram host_program;       ///< Holds none of the model's weights.
  std::vector<Segment> segments;  ///< By part.
  /// Those that the inputs' shapes decide. The host program checks the rest.
  std::vector<Requirement> requirements;
};

/// A value is computed in the first segment that needs it, outside the loops and branches that it
/// was made outside of. Views, and values that depend on no input, are made anew in each. A flow
/// without actions has one segment.
Pieces cut(const std::shared_ptr<ControlFlow>& flow);

}  // namespace quench::host
