#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "schedule/schedule.h"

/// What a profile shows of a program, besides its times.
namespace quench {

/// The least that any tactic must do for a region.
class RegionCost {
 public:
  RegionCost() = default;
  RegionCost(const Region& region, std::span<const Buffer> buffers);

  /// The multiplications and additions of its product, if it has one.
  double operations(std::span<const int64_t> symbols) const;
  /// Counts each element that it reads or writes once.
  double bytes(std::span<const int64_t> symbols) const;
  /// How its product multiplies, or else the type of what it stores.
  std::string_view precision() const { return precision_; }

 private:
  struct Traffic {
    DType dtype;
    Expr size;
    std::vector<Shape> sweeps;  ///< Each touches at most the product of its sizes.
  };

  std::vector<Shape> products_;  ///< Each has as many terms as the product of its sizes.
  std::vector<Traffic> traffic_;
  std::string_view precision_;
};

/// A program at some sizes. Steps are numbered as Program::steps gives them.
struct ProgramInfo {
  struct Step {
    RegionCost cost;
    int branch = 0;
    std::vector<int> after;
  };
  struct Block {
    OriginPtr origin;  ///< Null for scratch.
    size_t offset = 0;
    size_t bytes = 0;
    int first_step = 0;
    int last_step = 0;
  };
  std::vector<Step> steps;
  std::vector<Block> arena;
};

}  // namespace quench
