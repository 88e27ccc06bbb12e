#include <algorithm>

#include "cpu/ops/product.h"
#include "cpu/ops/tasks.h"

namespace quench::cpu {
namespace {

/// How many leading batch axes `b` varies along. The others only add rows to one problem.
size_t problem_rank(const Strided& b) {
  size_t rank = b.shape.size() - 2;
  while (rank > 0 && b.strides[rank - 1] == 0) --rank;
  return rank;
}

Strided without_shared_axes(Strided b) {
  const auto first = static_cast<ptrdiff_t>(problem_rank(b));
  b.shape.erase(b.shape.begin() + first, b.shape.end() - 2);
  b.strides.erase(b.strides.begin() + first, b.strides.end() - 2);
  return b;
}

class MatMul : public Step {
 public:
  MatMul(StepList& steps, const MatMulTask& task, const Body& body)
      : a_(as_float_rows(steps, task.a)),
        panels_(pack_panels(steps, without_shared_axes(task.b), simd().panel_width)),
        problem_rank_(problem_rank(task.b)),
        columns_(body.columns),
        body_(body, steps.buffers()) {}

  void run(const Frame& frame) const override {
    const Dims sizes = evaluate(a_.shape, frame.symbols);
    const Dims strides = evaluate(a_.strides, frame.symbols);
    const std::span<const int64_t> row_sizes(sizes.data(), sizes.size() - 1);
    const float* a = reinterpret_cast<const float*>(frame.buffers[a_.buffer]) +
                     a_.offset.evaluate(frame.symbols);

    Product product{.rows = 1,
                    .columns = columns_.evaluate(frame.symbols),
                    .length = sizes.back(),
                    .b = reinterpret_cast<const float*>(frame.buffers[panels_])};
    for (size_t axis = 0; axis < row_sizes.size(); ++axis) {
      (axis < problem_rank_ ? product.problems : product.rows) *= sizes[axis];
    }
    product.locate = [&](int64_t problem, int64_t first, int64_t count, const float** starts,
                         Scratch& /*scratch*/) {
      Odometer index(row_sizes, problem * product.rows + first);
      const size_t last = row_sizes.size() - 1;
      while (count > 0) {
        const float* start = a;
        for (size_t axis = 0; axis <= last; ++axis) start += index[axis] * strides[axis];
        const int64_t rows = std::min(count, row_sizes[last] - index[last]);
        for (int64_t row = 0; row < rows; ++row) *starts++ = start + row * strides[last];
        index.advance(rows);
        count -= rows;
      }
    };
    run_product(product, body_, frame);
  }

  std::vector<int> buffers() const override { return body_.buffers({a_.buffer, panels_}); }
  std::string_view tactic() const override { return "packed gemm"; }

 private:
  Strided a_;
  int panels_;
  size_t problem_rank_;
  Expr columns_;
  Epilogue body_;
};

}  // namespace

void add_task(StepList& steps, const MatMulTask& task, const Body& body) {
  steps.add(std::make_unique<MatMul>(steps, task, body));
}

}  // namespace quench::cpu
