#include <algorithm>
#include <cmath>
#include <numeric>
#include <type_traits>

#include "cpu/ops/tasks.h"
#include "cpu/tiles/loops.h"
#include "cpu/tiles/tile_runner.h"

namespace quench::cpu {
namespace {

/// Turns one row of eight-byte elements into another, of which the first `wanted` are read.
using RowKernel = std::function<void(const void* in, void* out, int64_t length, int64_t wanted)>;

/// Evaluates whole rows of an operand, transforms each, and applies the body to the results.
class RowTask : public Step {
 public:
  RowTask(TileProgram operand, RowKernel kernel, TileProgram body, std::string_view tactic)
      : operand_(std::move(operand)),
        kernel_(std::move(kernel)),
        body_(std::move(body)),
        tactic_(tactic) {}

  void run(const Frame& frame) const override {
    const int64_t rows = operand_.shape[row_variable].evaluate(frame.symbols);
    const int64_t length = operand_.shape[column_variable].evaluate(frame.symbols);
    const int64_t wanted = body_.shape[column_variable].evaluate(frame.symbols);
    if (rows == 0 || length == 0 || wanted == 0) return;
    const BoundProgram operand(operand_, frame.symbols, frame.buffers);
    const BoundProgram body(body_, frame.symbols, frame.buffers);
    const int64_t block = even_extent(rows, divide_up(4 * tile_lanes, length));
    frame.for_each(divide_up(rows, block), [&](int64_t item, Scratch& scratch) {
      const int64_t count = std::min(block, rows - item * block);
      std::array box = {WindowAxis{item * block, count, length}, WindowAxis{0, length, 1}};
      auto* in = scratch.take<int64_t>(count * length);
      auto* out = scratch.take<int64_t>(count * length);
      TileRunner(operand, scratch).sweep(box, in);
      for (int64_t row = 0; row < count; ++row)
        kernel_(in + row * length, out + row * length, length, wanted);
      box[1] = WindowAxis{0, wanted, 1};
      TileRunner(body, scratch).sweep(box, out);
    });
  }

  std::vector<int> buffers() const override { return operand_.buffers(body_.buffers()); }
  std::string_view tactic() const override { return tactic_; }

 private:
  TileProgram operand_;
  RowKernel kernel_;
  TileProgram body_;
  std::string_view tactic_;
};

/// The eight-byte type that holds the function's values.
DType wide_type(const Function& function) {
  const DType dtype = function.code.back().dtype;
  if (is_float(dtype)) return DType::f64;
  return dtype == DType::u64 ? dtype : DType::i64;
}

template <typename T>
T combine(ReduceOp op, T total, T x) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  if (op == ReduceOp::sum) return static_cast<Wrapping>(total) + x;
  if (op == ReduceOp::product) return static_cast<Wrapping>(total) * x;
  return std::isnan(x) || (op == ReduceOp::min ? x < total : x > total) ? x : total;
}

template <typename T>
void scan(ReduceOp op, const void* in, void* out, int64_t length, int64_t /*wanted*/) {
  const auto* row = static_cast<const T*>(in);
  std::partial_sum(row, row + length, static_cast<T*>(out),
                   [op](T total, T x) { return combine(op, total, x); });
}

template <typename T>
void sort(bool descending, const void* in, void* out, int64_t length, int64_t wanted) {
  const auto* row = static_cast<const T*>(in);
  auto* order = static_cast<int64_t*>(out);
  std::iota(order, order + length, 0);
  const auto precedes = [&](int64_t i, int64_t j) {
    const T a = row[descending ? j : i];
    const T b = row[descending ? i : j];
    return a < b || (std::isnan(b) && !std::isnan(a));
  };
  if (wanted > length / 4) return std::stable_sort(order, order + length, precedes);
  std::partial_sort(order, order + wanted, order + length,
                    [&](int64_t i, int64_t j) { return i < j ? !precedes(j, i) : precedes(i, j); });
}

}  // namespace

void add_task(StepList& steps, const ScanTask& task, const Body& body) {
  const DType dtype = wide_type(task.operand);
  const auto kernel = dtype == DType::f64   ? scan<double>
                      : dtype == DType::u64 ? scan<uint64_t>
                                            : scan<int64_t>;
  steps.add(std::make_unique<RowTask>(lower(nest_of(task.operand, dtype), steps.buffers()),
                                      std::bind_front(kernel, task.combine),
                                      lower(nest_of(body, dtype), steps.buffers()), "row scan"));
}

void add_task(StepList& steps, const SortTask& task, const Body& body) {
  const DType dtype = wide_type(task.operand);
  const auto kernel = dtype == DType::f64   ? sort<double>
                      : dtype == DType::u64 ? sort<uint64_t>
                                            : sort<int64_t>;
  steps.add(std::make_unique<RowTask>(lower(nest_of(task.operand, dtype), steps.buffers()),
                                      std::bind_front(kernel, task.descending),
                                      lower(nest_of(body, DType::i64), steps.buffers()),
                                      "row sort"));
}

}  // namespace quench::cpu
