#include <algorithm>

#include "cpu/ops/depthwise.h"
#include "cpu/ops/integer_product.h"
#include "cpu/ops/product.h"
#include "cpu/ops/tasks.h"
#include "cpu/ops/winograd/winograd.h"

namespace quench::cpu {
namespace {

/// What is fixed about a convolution's window.
struct Window {
  Dims sizes;
  Dims strides;
  Dims dilations;
  int64_t channels = 0;  ///< Of one tap in one problem.
  /// The taps along the last axis that make one segment: all of them where they are adjacent.
  int64_t joined = 1;

  size_t rank() const { return sizes.size(); }
  int64_t segments() const { return element_count(sizes) / joined; }
};

/// Finds the input under the window of each output position, at the sizes of one run.
template <typename T>
class Patches {
 public:
  Patches(const Window& window, const Strided& x, const Shape& pads, const Shape& result,
          const Frame& frame)
      : window_(window),
        input_(x, pads, frame),
        positions_(evaluate(result, frame.symbols)),
        zeros_(window.joined * window.channels) {
    positions_.pop_back();
    Odometer tap(window.sizes, 0);
    for (int64_t segment = 0; segment < window.segments(); ++segment) {
      int64_t offset = 0;
      for (size_t axis = 0; axis < window.rank(); ++axis) {
        shifts_.push_back(tap[axis] * window.dilations[axis]);
        offset += shifts_.back() * input_.strides[axis + 1];
      }
      offsets_.push_back(offset);
      for (int64_t i = 0; i < window.joined; ++i) tap.advance();
    }
  }

  int64_t count() const { return element_count(positions_); }
  const T* zeros() const { return zeros_.data(); }

  void locate(int64_t group, int64_t first, int64_t count, const T** starts,
              Scratch& scratch) const {
    Odometer position(positions_, first);
    const size_t last = window_.rank() - 1;
    const size_t segments = offsets_.size();
    while (count > 0) {
      int64_t origin = position[0] * input_.strides[0] + group * window_.channels;
      bool inside = true;
      int64_t margin = 0;
      PerAxis corner;
      for (size_t axis = 0; axis <= last; ++axis) {
        corner[axis] = position[axis + 1] * window_.strides[axis] - input_.pads[axis];
        origin += corner[axis] * input_.strides[axis + 1];
        const int64_t reach = (window_.sizes[axis] - 1) * window_.dilations[axis];
        margin = input_.sizes[axis + 1] - 1 - corner[axis] - reach;
        inside = inside && corner[axis] >= 0 && margin >= 0;
      }
      // Along the last axis the window then slides as far as the border without a check.
      const int64_t rows = !inside ? 1
                                   : std::min({count, positions_.back() - position[last + 1],
                                               margin / window_.strides[last] + 1});
      const int64_t step = window_.strides[last] * input_.strides[last + 1];
      for (int64_t row = 0; row < rows; ++row, origin += step, starts += segments) {
        for (size_t segment = 0; segment < segments; ++segment) {
          starts[segment] = inside ? input_.data + origin + offsets_[segment]
                                   : at_border(corner, origin, segment, scratch);
        }
      }
      position.advance(rows);
      count -= rows;
    }
  }

 private:
  /// A segment that is partly outside the input is copied into padding.
  const T* at_border(const PerAxis& corner, int64_t origin, size_t segment,
                     Scratch& scratch) const {
    const size_t last = window_.rank() - 1;
    const int64_t* shifts = &shifts_[segment * window_.rank()];
    for (size_t axis = 0; axis < last; ++axis) {
      const int64_t coordinate = corner[axis] + shifts[axis];
      if (coordinate < 0 || coordinate >= input_.sizes[axis + 1]) return zeros();
    }
    const int64_t coordinate = corner[last] + shifts[last];
    const int64_t begin = std::max<int64_t>(-coordinate, 0);
    const int64_t end = std::min(input_.sizes[last + 1] - coordinate, window_.joined);
    if (begin >= end) return zeros();
    const T* inside = input_.data + (origin + offsets_[segment] + begin * window_.channels);
    if (end - begin == window_.joined) return inside;
    T* const copy = scratch.take<T>(std::ssize(zeros_));
    std::ranges::copy(zeros_, copy);
    std::copy_n(inside, (end - begin) * window_.channels, copy + begin * window_.channels);
    return copy;
  }

  const Window& window_;
  PaddedInput<T> input_;
  Dims positions_;
  std::vector<T> zeros_;
  Dims offsets_;  ///< Of each segment from the window's corner,
  Dims shifts_;   ///< and the same along each axis.
};

/// The weights as [groups, filters, depth].
Strided filter_matrices(const ConvTask& task) {
  const Expr filters = task.w.shape.front().constant() / task.conv.groups;
  const Expr depth = product(std::span(task.w.shape).subspan(1));
  return {task.w.buffer,
          task.w.offset,
          {task.conv.groups, filters, depth},
          {filters * depth, depth, 1}};
}

template <typename Panels>
class Conv : public Step {
 public:
  using Term = Panels::Term;

  Conv(StepList& steps, const ConvTask& task, const Body& body)
      : x_(Panels::rows_of(steps, task.x)),
        pads_(task.conv.pads),
        result_(task.result),
        problems_(task.conv.groups),
        columns_(task.w.shape.front().constant() / problems_),
        body_(body, steps.buffers(), Panels::finishes_sums),
        panels_(steps, filter_matrices(task), task.math) {
    const Dims w = static_dims(task.w.shape).value();
    window_ = {Dims(w.begin() + 1, w.end() - 1), task.conv.strides, task.conv.dilations, w.back()};
    // Joining pays where taps are short. Long ones are not worth a copy at each border.
    constexpr int64_t long_tap = 64;
    if (problems_ == 1 && w.back() < long_tap && window_.dilations.back() == 1 &&
        x_.strides[window_.rank()] == w.back()) {
      window_.joined = window_.sizes.back();
    }
  }

  void run(const Frame& frame) const override {
    const Patches<Term> patches(window_, x_, pads_, result_, frame);
    panels_.multiply({.problems = problems_,
                      .rows = patches.count(),
                      .columns = columns_,
                      .segments = window_.segments(),
                      .length = window_.joined * window_.channels,
                      .side_by_side = true,
                      .locate = std::bind_front(&Patches<Term>::locate, &patches),
                      .zeros = patches.zeros()},
                     body_, frame);
  }

  std::vector<int> buffers() const override { return body_.buffers({x_.buffer, panels_.buffer()}); }
  std::string_view tactic() const override { return panels_.tactic("indirect gemm"); }

 private:
  Strided x_;
  Shape pads_;
  Shape result_;
  int64_t problems_;
  int64_t columns_;
  Epilogue body_;
  Window window_;
  Panels panels_;
};

}  // namespace

void add_task(StepList& steps, const ConvTask& task, const Body& body) {
  if (suits_integer_kernels(task.math, task.x, task.w, steps.buffers())) {
    steps.add(std::make_unique<Conv<IntegerPanels>>(steps, task, body));
  } else if (!add_depthwise(steps, task, body) && !add_winograd(steps, task, body)) {
    steps.add(std::make_unique<Conv<FloatPanels>>(steps, task, body));
  }
}

}  // namespace quench::cpu
