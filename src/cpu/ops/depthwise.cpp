#include "cpu/ops/depthwise.h"

#include <algorithm>

#include "cpu/ops/product.h"

namespace quench::cpu {
namespace {

/// Slides the window over the input, at the sizes of one run.
class Slider {
 public:
  Slider(const Strided& x, const op::Conv& conv, const Dims& window, const Shape& result,
         const Frame& frame)
      : conv_(conv),
        window_(window),
        input_(x, conv.pads, frame),
        positions_(evaluate(result, frame.symbols)) {
    positions_.pop_back();
  }

  int64_t count() const { return element_count(positions_); }

  void multiply(const ResultBlock& block, const float* weights, int64_t pitch,
                Scratch& scratch) const {
    const size_t last = window_.size() - 1;
    Tap* const taps = scratch.take<Tap>(element_count(window_));
    Sweep sweep{.x = input_.data + block.column,
                .step = conv_.strides[last] * input_.strides[last + 1],
                .weights = weights + block.column};
    Odometer position(positions_, block.row);
    for (; sweep.first_row < block.sums.a.count; sweep.first_row += sweep.rows) {
      sweep.taps = find_taps(position, pitch, taps);
      sweep.rows = std::min(steps_with_same_taps(position), block.sums.a.count - sweep.first_row);
      simd().multiply_depthwise(block.sums, sweep);
      position.advance(sweep.rows);
    }
  }

 private:
  int64_t corner(const Odometer& position, size_t axis) const {
    return position[axis + 1] * conv_.strides[axis] - input_.pads[axis];
  }

  /// Those that lie inside the input. Each axis in turn repeats the taps of the axes after it.
  std::span<const Tap> find_taps(const Odometer& position, int64_t pitch, Tap* taps) const {
    size_t count = 1;
    taps[0] = {position[0] * input_.strides[0], 0};
    for (size_t axis = window_.size(); axis-- > 0; pitch *= window_[axis]) {
      const int64_t start = corner(position, axis);
      const int64_t dilation = conv_.dilations[axis];
      int64_t first = 0;
      int64_t end = window_[axis];
      while (first < end && start + first * dilation < 0) ++first;
      while (first < end && start + (end - 1) * dilation >= input_.sizes[axis + 1]) --end;
      // Backwards, so that the taps being repeated are the last to be overwritten.
      for (int64_t k = end; k-- > first;) {
        const Tap shift = {(start + k * dilation) * input_.strides[axis + 1], k * pitch};
        std::transform(taps, taps + count, taps + (k - first) * count, [&](const Tap& tap) {
          return Tap{tap.input + shift.input, tap.weight + shift.weight};
        });
      }
      count *= end - first;
    }
    return {taps, count};
  }

  int64_t steps_with_same_taps(const Odometer& position) const {
    const size_t last = window_.size() - 1;
    const int64_t start = corner(position, last);
    const int64_t margin =
        input_.sizes[last + 1] - 1 - start - (window_[last] - 1) * conv_.dilations[last];
    if (start < 0 || margin < 0) return 1;
    return std::min(positions_.back() - position[last + 1], margin / conv_.strides[last] + 1);
  }

  const op::Conv& conv_;
  const Dims& window_;
  PaddedInput<float> input_;
  Dims positions_;
};

class Depthwise : public Step {
 public:
  Depthwise(StepList& steps, const ConvTask& task, const Body& body)
      : x_(as_float_rows(steps, task.x)),
        conv_(task.conv),
        window_(static_dims(Shape(task.w.shape.begin() + 1, task.w.shape.end() - 1)).value()),
        result_(task.result),
        pitch_(round_up(conv_.groups, simd().lanes)),
        body_(body, steps.buffers()) {
    const int64_t taps = element_count(window_);
    weights_ =
        pack_panels(steps, {task.w.buffer, task.w.offset, {conv_.groups, taps}, {taps, 1}}, pitch_);
  }

  void run(const Frame& frame) const override {
    const Slider slider(x_, conv_, window_, result_, frame);
    const auto* weights = reinterpret_cast<const float*>(frame.buffers[weights_]);
    const Results results{.rows = slider.count(),
                          .columns = conv_.groups,
                          .depth = element_count(window_),
                          .by_whole_rows = true};
    run_blocks(results, body_, frame, [&](const ResultBlock& block, Scratch& scratch) {
      slider.multiply(block, weights, pitch_, scratch);
    });
  }

  std::vector<int> buffers() const override { return body_.buffers({x_.buffer, weights_}); }
  std::string_view tactic() const override { return "depthwise"; }

 private:
  Strided x_;
  op::Conv conv_;
  Dims window_;
  Shape result_;
  int64_t pitch_;  ///< Of the weights, which lie as [taps, channels].
  Epilogue body_;
  int weights_ = 0;
};

}  // namespace

bool add_depthwise(StepList& steps, const ConvTask& task, const Body& body) {
  const int64_t groups = task.conv.groups;
  if (groups == 1 || task.w.shape.front() != groups || task.w.shape.back() != 1) return false;
  steps.add(std::make_unique<Depthwise>(steps, task, body));
  return true;
}

}  // namespace quench::cpu
