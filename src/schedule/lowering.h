#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "schedule/schedule.h"
#include "schedule/storage.h"

namespace quench {

/// Turns values, as functions of their index, into scalar instructions. It looks through every
/// value that is not stored. Results are positions in the code.
class Lowering {
 public:
  /// Told of each load, with its offset; gives the buffer's number.
  using OnLoad = std::function<int(const Place&, const Expr& offset)>;

  Lowering(const Storage& storage, int loop_variables, OnLoad on_load)
      : storage_(storage), next_variable_(loop_variables), on_load_(std::move(on_load)) {}

  /// With `inside` false the index may lie outside the value, and the result is then unused.
  int evaluate(Value value, const Index& index, bool inside = true);
  /// Computes the value itself even if it is stored.
  int compute(Value value, const Index& index, bool inside = true);
  /// From now on the stored value is at hand, and is read only where it was computed.
  void define(Value value, int instruction) { defined_[value] = instruction; }
  /// From now on such a value may also be read in the other column of a pair.
  void allow_partners(bool allowed) { allows_partners_ = allowed; }
  /// From now on indices mean nothing where the guard fails, and nothing is loaded there.
  void restrict_loads(Guard guard) { restriction_ = std::move(guard); }
  /// `index`, followed by a variable for each of the positions that a gather or scatter loads.
  Index bind(std::span<const Value> positions, const Shape& extents, const Index& index,
             bool inside);
  int emit(Instruction instruction);
  /// The instruction's value, rounded to a half type.
  int rounded(int instruction, DType half);

  /// The code so far, less what `results` do not need. Renumbers those.
  std::vector<Instruction> finish(const std::vector<int*>& results) const;
  /// The element counts of all that was indexed.
  const std::vector<Expr>& extents() const { return extents_; }

 private:
  struct Evaluated {
    Index index;
    bool inside = true;
    Guard restriction;
    int instruction = 0;
  };

  int number(DType dtype, Scalar value);
  int index_value(DType dtype, const Expr& expr);
  int choose(const Guard& guard, int inside, int outside);
  int load(Value value, const Index& index, bool inside);
  int of_pointwise(Value value, ScalarOp op, const Index& index, bool inside);
  int of_view(Value value, const op::Reindex& view, const Index& index, bool inside);
  int of_concat(Value value, int axis, const Index& index, bool inside);
  int of_sizes(Value value, const op::Sizes& sizes, const Index& index);

  const Storage& storage_;
  int next_variable_;
  OnLoad on_load_;
  Guard restriction_;
  std::vector<Instruction> code_;
  std::vector<Expr> extents_;
  std::unordered_map<Value, int> defined_;
  bool allows_partners_ = false;
  std::unordered_map<Value, std::vector<Evaluated>> evaluated_;
};

/// The type that instructions give a value of this type.
inline DType working_type(DType dtype) { return is_half(dtype) ? DType::f32 : dtype; }

}  // namespace quench
