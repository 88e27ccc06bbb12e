#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "cpu/ops/product.h"
#include "cpu/ops/tasks.h"
#include "cpu/tiles/loops.h"

namespace quench::cpu {
namespace {

/// A block of keys and values is laid out once for a block of queries, which then goes past it in
/// strips whose scores fit in the first-level cache.
constexpr int64_t most_queries = 384;
constexpr int64_t most_keys = 256;
constexpr int64_t strip_scores = 6144;
/// For so few queries, transposing the keys takes longer than a dot product for each score.
constexpr int64_t few_queries = 2;

bool is_constant(const Function& function, double number) {
  const Instruction& last = function.code.back();
  return last.kind == Instruction::Kind::constant && to_double(last.number) == number;
}

static_assert(masking_bias == static_cast<float>(op::Attention::masking_bias));

/// The scale that the softmax can apply by itself.
std::optional<float> uniform_scale(const Function& scale) {
  const Instruction& last = scale.code.back();
  if (last.kind != Instruction::Kind::constant || to_double(last.number) == 0) return std::nullopt;
  return static_cast<float>(to_double(last.number));
}

/// Scales the products in the window, in place. A scale of 0 hides even a NaN.
Nest scaling_nest(Function scale) {
  using Kind = Instruction::Kind;
  const auto add = [&](Instruction instruction) {
    scale.code.push_back(std::move(instruction));
    return static_cast<int>(scale.code.size()) - 1;
  };
  const auto apply = [&](ScalarOp op, std::vector<int> operands) {
    const DType dtype = is_comparison(op) ? DType::boolean : DType::f32;
    return add(
        {.kind = Kind::apply, .dtype = dtype, .operands = std::move(operands), .scalar = op});
  };
  const int factor = static_cast<int>(scale.code.size()) - 1;
  const int zero = add({.number = 0.0});
  const int scaled = apply(ScalarOp::mul, {add({.kind = Kind::result}), factor});
  apply(ScalarOp::select, {apply(ScalarOp::equal, {factor, zero}), zero, scaled});
  return nest_of(scale, DType::f32);
}

bool masks(float bias) { return bias < masking_bias; }

/// How many of the block's first keys have any weight: those after them are masked in every row, as
/// under a causal mask. But a row with no other key does weigh its masked ones.
int64_t open_keys(const SoftmaxBlock& block) {
  int64_t open = 0;
  for (int64_t row = block.rows; row-- > 0 && open < block.columns;) {
    const float* const biases = block.biases + row * block.bias_pitch;
    const bool has_seen_a_key = block.max[row] > masking_bias / 2;
    if (!has_seen_a_key && std::all_of(biases, biases + block.columns, masks)) return block.columns;
    if (block.bias_pitch == 0 && row + 1 < block.rows) continue;
    int64_t end = block.columns;
    while (end > open && masks(biases[end - 1])) --end;
    open = end;
  }
  return open;
}

/// A matrix in scratch memory.
class Matrix {
 public:
  /// Its padding is zero, because stray denormal numbers are slow to multiply.
  Matrix(int64_t rows, int64_t columns, Scratch& scratch)
      : pitch_(pitch_for(columns)),
        data_(scratch.take<float>(rows * pitch_)),
        starts_(scratch.take<const float*>(rows)) {
    const int64_t last_vector = std::max<int64_t>(columns - 1, 0) / widest_vector * widest_vector;
    for (int64_t i = 0; i < rows; ++i) {
      starts_[i] = row(i);
      std::fill_n(row(i) + last_vector, widest_vector, 0.0F);
    }
  }

  float* row(int64_t i) const { return data_ + i * pitch_; }
  int64_t pitch() const { return pitch_; }
  IndirectRows rows(int64_t first, int64_t count, int64_t length) const {
    return {.starts = starts_ + first, .count = count, .length = length};
  }

 private:
  int64_t pitch_;
  float* data_;
  const float** starts_;
};

void multiply(const IndirectRows& a, const Matrix& b, int64_t columns, const Matrix& c,
              int64_t first_row, bool accumulate) {
  const Simd& kernels = simd();
  for (int64_t column = 0; column < columns; column += kernels.panel_width) {
    kernels.multiply({a, b.row(0) + column, b.pitch(), c.row(first_row) + column, c.pitch(),
                      std::min(kernels.panel_width, columns - column), accumulate});
  }
}

/// Evaluates blocks of a function over [batch.., rows, columns], in one batch entry.
class BlockReader {
 public:
  BlockReader(const BoundProgram& bound, const Odometer& entry, Scratch& scratch)
      : runner_(bound, scratch), box_(bound.program.shape.size()) {
    for (size_t axis = 0; axis + 2 < box_.size(); ++axis) box_[axis].start = entry[axis];
  }

  void read(WindowAxis rows, WindowAxis columns, const Matrix& into) {
    box_[box_.size() - 2] = rows;
    box_.back() = columns;
    runner_.sweep(box_, into.row(0));
  }

 private:
  TileRunner runner_;
  std::vector<WindowAxis> box_;
};

class Attention : public Step {
 public:
  Attention(const AttentionTask& task, const Body& body, std::span<const Buffer> buffers)
      : q_(lower(nest_of(task.q, DType::f32), buffers)),
        k_(lower(nest_of(task.k, DType::f32), buffers)),
        v_(lower(nest_of(task.v, DType::f32), buffers)),
        scaling_(lower(scaling_nest(task.scale), buffers)),
        bias_(lower(nest_of(task.bias, DType::f32), buffers)),
        body_(lower(nest_of(body), buffers)),
        uniform_scale_(uniform_scale(task.scale)),
        is_biased_(!is_constant(task.bias, 0)),
        bias_varies_by_query_(
            varies_with(task.bias.code, static_cast<int>(task.bias.shape.size()) - 2).back()),
        zeroes_nan_rows_(task.zeroes_nan_rows) {}

  void run(const Frame& frame) const override {
    const auto bind = [&](const TileProgram& program) {
      return BoundProgram(program, frame.symbols, frame.buffers);
    };
    const Dims q = evaluate(q_.shape, frame.symbols);
    const Dims v = evaluate(v_.shape, frame.symbols);
    const size_t m = q.size() - 2;
    const Problem problem{bind(q_),
                          bind(k_),
                          bind(v_),
                          bind(scaling_),
                          bind(bias_),
                          bind(body_),
                          Dims(q.begin(), q.end() - 2),
                          q[m],
                          v[m],
                          q.back(),
                          v.back()};
    const int64_t entries = element_count(problem.batch);
    if (entries == 0 || problem.queries == 0) return;

    // For each key: the two products, the softmax, and laying it out.
    const auto keys = static_cast<double>(problem.keys);
    const auto sizes = static_cast<double>(problem.key_size + problem.value_size);
    const int64_t rows = best_cut({.pieces = entries,
                                   .rows = problem.queries,
                                   .most_rows = most_queries,
                                   .row_time = keys * (sizes + 48),
                                   .item_time = 100e3 + keys * sizes * fetch_time})
                             .rows;
    const int64_t blocks = divide_up(problem.queries, rows);
    frame.for_each(entries * blocks, [&](int64_t item, Scratch& scratch) {
      const int64_t first = item % blocks * rows;
      attend(problem, item / blocks, first, std::min(rows, problem.queries - first), scratch);
    });
  }

  std::vector<int> buffers() const override {
    return q_.buffers(k_.buffers(v_.buffers(scaling_.buffers(bias_.buffers(body_.buffers())))));
  }
  std::string_view tactic() const override { return "online softmax"; }

 private:
  struct Problem {
    BoundProgram q, k, v, scaling, bias, body;
    Dims batch;
    int64_t queries, keys, key_size, value_size;
  };

  void attend(const Problem& problem, int64_t entry, int64_t first_query, int64_t queries,
              Scratch& scratch) const {
    const int64_t d = problem.key_size;
    const int64_t e = problem.value_size;
    const int64_t block = even_extent(problem.keys, most_keys);
    const int64_t strip_rows = std::min(strip_scores / block, SoftmaxBlock::most_rows);
    const int64_t strip_size = even_extent(queries, strip_rows, kernel_rows);
    const Matrix q(queries, d, scratch);
    const bool transposes = problem.queries > few_queries;
    const Matrix k(transposes ? d : block, transposes ? block : d, scratch);
    const Matrix v(block, e, scratch);
    const Matrix scores(strip_size, block, scratch);
    const Matrix biases(bias_varies_by_query_ ? strip_size : 1, block, scratch);
    const Matrix totals(queries, e, scratch);
    std::fill_n(totals.row(0), queries * totals.pitch(), 0.0F);
    auto* const max = scratch.take<float>(queries);
    auto* const sum = scratch.take<float>(queries);
    std::fill_n(max, queries, -std::numeric_limits<float>::infinity());
    std::fill_n(sum, queries, 0.0F);

    const Odometer index(problem.batch, entry);
    BlockReader(problem.q, index, scratch).read({first_query, queries, q.pitch()}, {0, d, 1}, q);
    BlockReader k_reader(problem.k, index, scratch);
    BlockReader v_reader(problem.v, index, scratch);
    BlockReader scaler(problem.scaling, index, scratch);
    BlockReader bias_reader(problem.bias, index, scratch);
    for (int64_t key = 0; key < problem.keys; key += block) {
      const int64_t keys = std::min(block, problem.keys - key);
      k_reader.read({key, keys, transposes ? 1 : k.pitch()}, {0, d, transposes ? k.pitch() : 1}, k);
      v_reader.read({key, keys, v.pitch()}, {0, e, 1}, v);
      for (int64_t strip = 0; strip < queries; strip += strip_size) {
        const int64_t rows = std::min(strip_size, queries - strip);
        SoftmaxBlock softmax = {
            scores.row(0), scores.pitch(),    rows,           keys, max + strip,
            sum + strip,   totals.row(strip), totals.pitch(), e,    uniform_scale_.value_or(1)};
        if (is_biased_) {
          if (bias_varies_by_query_ || strip == 0) {
            bias_reader.read(
                {first_query + strip, bias_varies_by_query_ ? rows : 1, biases.pitch()},
                {key, keys, 1}, biases);
          }
          softmax.biases = biases.row(0);
          softmax.bias_pitch = bias_varies_by_query_ ? biases.pitch() : 0;
          softmax.columns = open_keys(softmax);
        }
        const int64_t open = softmax.columns;
        if (open == 0) continue;
        if (transposes) {
          multiply(q.rows(strip, rows, d), k, open, scores, 0, false);
        } else {
          for (int64_t row = 0; row < rows; ++row) {
            simd().score_keys(q.row(strip + row), k.rows(0, open, d), scores.row(row));
          }
        }
        if (!uniform_scale_) {
          scaler.read({first_query + strip, rows, scores.pitch()}, {key, open, 1}, scores);
        }
        if (simd().soften(softmax)) multiply(scores.rows(0, rows, open), v, e, totals, strip, true);
      }
    }

    const MapKernel scale = simd().find_map(ScalarOp::mul);
    for (int64_t row = 0; row < queries; ++row) {
      const float factor = sum[row] == 0 ? 0 : 1 / sum[row];
      scale({{Lanes{totals.row(row)}, Lanes{&factor, true}}, totals.row(row), e});
      if (zeroes_nan_rows_ && std::isnan(factor)) std::fill_n(totals.row(row), e, 0.0F);
    }
    TileRunner(problem.body, scratch)
        .sweep({{entry * problem.queries + first_query, queries, totals.pitch()}, {0, e, 1}},
               totals.row(0));
  }

  TileProgram q_, k_, v_, scaling_, bias_, body_;
  std::optional<float> uniform_scale_;
  bool is_biased_;
  bool bias_varies_by_query_;
  bool zeroes_nan_rows_;
};

}  // namespace

void add_task(StepList& steps, const AttentionTask& task, const Body& body) {
  steps.add(std::make_unique<Attention>(task, body, steps.buffers()));
}

}  // namespace quench::cpu
