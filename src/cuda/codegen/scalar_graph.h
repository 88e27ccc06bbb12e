#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace quench::cuda {

/// The C++ expressions of one thread. Equal ones are the same node, so what several elements have
/// in common is computed once. Where each is written out is for a Printer to decide.
class ScalarGraph {
 public:
  using Id = int;

  /// What must have happened before a node can be computed, as a set of bits.
  using Needs = std::uint8_t;
  static constexpr Needs inputs = 1;   ///< wait_for_inputs()
  static constexpr Needs loop = 2;     ///< The start of an iteration.
  static constexpr Needs results = 4;  ///< A reduction, or the region's task.

  enum class Kind : std::uint8_t {
    phrase,  ///< So cheap that it is inlined at each use.
    value,
    load,
    effect,
  };

  struct Node {
    Kind kind = Kind::phrase;
    std::string type;
    std::string pattern;  ///< Each $ stands for the next operand.
    std::vector<Id> operands;
    Needs needs = 0;
    int bytes = 0;  ///< Of a load.
    int depth = 0;  ///< The longest chain of loads that ends here.
  };

  /// A literal, or a name that the caller declares.
  Id leaf(std::string text, Needs needs = 0);
  Id phrase(std::string pattern, std::vector<Id> operands);
  Id value(std::string_view type, std::string pattern, std::vector<Id> operands);
  Id load(std::string type, std::string pattern, std::vector<Id> operands, int bytes, Needs needs);
  /// A statement. It is never merged with another.
  Id effect(std::string pattern, std::vector<Id> operands);

  const Node& operator[](Id id) const { return nodes_[id]; }
  int size() const { return static_cast<int>(nodes_.size()); }
  /// The node as a single expression.
  std::string spelled_out(Id id) const;

 private:
  Id add(Node node);

  std::vector<Node> nodes_;
  std::unordered_map<std::string, Id> twins_;
};

/// Writes the body of a method: each node once, in the innermost open scope, when first used.
class Printer {
 public:
  using Id = ScalarGraph::Id;

  explicit Printer(const ScalarGraph& graph) : graph_(graph) {}

  void line(std::string_view text);
  void open(std::string_view header);
  void close();

  /// Writes what the node still lacks, and returns C++ for its value.
  std::string use(Id id);
  /// The node's value is already there, under this name.
  void define(Id id, std::string name);

  /// Writes the loads behind `roots` that need none of `missing`, up to `budget` bytes of them, so
  /// that they are in flight together. Returns those written.
  std::vector<Id> issue_loads(std::span<const Id> roots, ScalarGraph::Needs missing = 0,
                              int budget = std::numeric_limits<int>::max());
  /// The loads, then the rest.
  void write(std::span<const Id> roots);

  const std::string& text() const { return text_; }

 private:
  const ScalarGraph& graph_;
  std::string text_;
  std::unordered_map<Id, std::string> names_;
  std::vector<std::vector<Id>> scopes_ = {{}};
  int values_ = 0;
};

}  // namespace quench::cuda
