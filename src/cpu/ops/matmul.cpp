#include <algorithm>

#include "cpu/ops/integer_product.h"
#include "cpu/ops/packed_matmul.h"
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

template <typename Panels>
class MatMul : public Step {
 public:
  using Term = Panels::Term;

  MatMul(StepList& steps, const MatMulTask& task, const Body& body)
      : a_(Panels::rows_of(steps, task.a)),
        panels_(steps, without_shared_axes(task.b), task.math),
        problem_rank_(problem_rank(task.b)),
        columns_(body.columns),
        body_(body, steps.buffers(), Panels::finishes_sums) {}

  void run(const Frame& frame) const override {
    const Dims sizes = evaluate(a_.shape, frame.symbols);
    const Dims strides = evaluate(a_.strides, frame.symbols);
    const std::span<const int64_t> row_sizes(sizes.data(), sizes.size() - 1);
    const Term* a =
        reinterpret_cast<const Term*>(frame.buffers[a_.buffer]) + a_.offset.evaluate(frame.symbols);

    Product<Term> product{
        .rows = 1, .columns = columns_.evaluate(frame.symbols), .length = sizes.back()};
    for (size_t axis = 0; axis < row_sizes.size(); ++axis) {
      (axis < problem_rank_ ? product.problems : product.rows) *= sizes[axis];
    }
    product.locate = [&](int64_t problem, int64_t first, int64_t count, const Term** starts,
                         Scratch& /*scratch*/) {
      Odometer index(row_sizes, problem * product.rows + first);
      const size_t last = row_sizes.size() - 1;
      while (count > 0) {
        const Term* start = a;
        for (size_t axis = 0; axis <= last; ++axis) start += index[axis] * strides[axis];
        const int64_t rows = std::min(count, row_sizes[last] - index[last]);
        for (int64_t row = 0; row < rows; ++row) *starts++ = start + row * strides[last];
        index.advance(rows);
        count -= rows;
      }
    };
    panels_.multiply(product, body_, frame);
  }

  std::vector<int> buffers() const override { return body_.buffers({a_.buffer, panels_.buffer()}); }
  std::string_view tactic() const override { return panels_.tactic("packed gemm"); }

 private:
  Strided a_;
  Panels panels_;
  size_t problem_rank_;
  Expr columns_;
  Epilogue body_;
};

}  // namespace

void add_task(StepList& steps, const MatMulTask& task, const Body& body) {
  if (task.packed) return add_packed_matmul(steps, task, body);
  if (suits_integer_kernels(task.math, task.a, task.b, steps.buffers())) {
    steps.add(std::make_unique<MatMul<IntegerPanels>>(steps, task, body));
  } else {
    steps.add(std::make_unique<MatMul<FloatPanels>>(steps, task, body));
  }
}

}  // namespace quench::cpu
