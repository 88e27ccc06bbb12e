#include "ir/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "base/parallel.h"
#include "ir/nms.h"
#include "ir/text.h"

namespace quench {
namespace {

/// Calls `work(i)` for each i in [0, count), on several threads if there is enough to do.
template <typename Work>
void for_each(int64_t count, int64_t steps_each, const Work& work) {
  constexpr int64_t steps_per_task = 1 << 16;
  const int64_t per_task = std::max<int64_t>(1, steps_per_task / std::max<int64_t>(1, steps_each));
  const auto task = [&](int64_t number, int /*worker*/) {
    const int64_t end = std::min(count, (number + 1) * per_task);
    for (int64_t i = number * per_task; i < end; ++i) work(i);
  };
  if (count <= per_task) return task(0, 0);
  parallel_for((count + per_task - 1) / per_task, task);
}

Dims index_at(int64_t position, std::span<const int64_t> dims) {
  Dims index(dims.size());
  for (size_t axis = dims.size(); axis-- > 0; position /= dims[axis]) {
    index[axis] = position % dims[axis];
  }
  return index;
}

int64_t last_size(const Dims& dims) { return dims.empty() ? 1 : dims.back(); }

void copy_element(const Tensor& to, int64_t at, const Tensor& from, int64_t source, int64_t width) {
  std::memcpy(to.bytes.mutable_data() + at * width, from.bytes.data() + source * width,
              static_cast<size_t>(width));
}

std::vector<double> doubles_of(const Tensor& tensor) {
  std::vector<double> values(static_cast<size_t>(tensor.size()));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = to_double(tensor.get(i));
  return values;
}

double dot(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

/// An expression along one row of a tensor. It is evaluated once for the row if it is linear there.
class RowValues {
 public:
  RowValues(Expr expr, int rank, std::span<const int64_t> symbols)
      : expr_(std::move(expr)),
        step_(rank == 0 ? Expr(0) : stride_of(expr_, rank - 1)),
        symbols_(symbols) {}

  /// `index` is that of the row's first element.
  Dims along(Dims index, int64_t length) const {
    Dims values(static_cast<size_t>(length));
    if (step_) {
      const int64_t first = expr_.evaluate(symbols_, index);
      const int64_t step = step_->evaluate(symbols_, index);
      for (int64_t i = 0; i < length; ++i) values[i] = first + i * step;
      return values;
    }
    for (; index.back() < length; ++index.back()) {
      values[index.back()] = expr_.evaluate(symbols_, index);
    }
    return values;
  }

 private:
  Expr expr_;
  std::optional<Expr> step_;
  std::span<const int64_t> symbols_;
};

/// Evaluates one node: a call operator for each primitive.
class Evaluator {
 public:
  Evaluator(const Node& node, std::span<const Tensor> operands, std::span<const int64_t> symbols)
      : node_(node),
        operands_(operands),
        symbols_(symbols),
        dims_(evaluate(node.shape, symbols)),
        size_(element_count(dims_)),
        width_(static_cast<int64_t>(byte_size(node.dtype))) {}

  Tensor operator()(const op::Input& /*input*/) const {
    fail("internal error: an input has no value of its own. Please report this");
  }

  Tensor operator()(const op::Constant& constant) const { return constant.peek(); }

  Tensor operator()(const op::Sizes& sizes) const {
    return tabulate(1, [&](int64_t i) { return sizes.elements[i].evaluate(symbols_); });
  }

  Tensor operator()(const op::Iota& iota) const {
    return tabulate(1,
                    [&](int64_t i) { return iota.element.evaluate(symbols_, index_at(i, dims_)); });
  }

  Tensor operator()(const op::Pointwise& pointwise) const {
    return tabulate(1, [&](int64_t i) {
      std::array<Scalar, 3> values;
      for (size_t k = 0; k < operands_.size(); ++k) values.at(k) = operands_[k].get(i);
      return apply_scalar(pointwise.scalar, operands_.back().dtype, node_.dtype,
                          std::span(values).first(operands_.size()));
    });
  }

  Tensor operator()(const op::Reindex& view) const {
    const Tensor& x = operands_[0];
    const Expr address = flatten(view.index, node_.operands[0]->shape);
    if (view.guard.empty() && x.size() == size_ &&
        address == flatten(variables_over(node_.shape), node_.shape)) {
      return {node_.dtype, dims_, x.bytes};
    }
    const RowValues addresses(address, node_.rank(), symbols_);
    std::vector<RowValues> conditions;
    for (const Expr& condition : view.guard)
      conditions.emplace_back(condition, node_.rank(), symbols_);
    const Tensor fill = Tensor::filled(node_.dtype, {}, view.fill);
    const int64_t available = x.size();
    const int64_t length = last_size(dims_);
    return by_rows(length, [&](const Tensor& result, int64_t row) {
      const Dims index = index_at(row * length, dims_);
      const Dims sources = addresses.along(index, length);
      Dims margins(sources.size(), 0);
      for (const RowValues& condition : conditions) {
        std::ranges::transform(margins, condition.along(index, length), margins.begin(),
                               std::ranges::min);
      }
      for (int64_t i = 0; i < length; ++i) {
        const bool inside = margins[i] >= 0;
        ensure(!inside || (sources[i] >= 0 && sources[i] < available), "a view stays in bounds");
        copy_element(result, row * length + i, inside ? x : fill, inside ? sources[i] : 0, width_);
      }
    });
  }

  Tensor operator()(const op::Gather& gather) const {
    if (operands_[0].size() == 0) return Tensor::filled(node_.dtype, dims_, int64_t{0});
    Tensor result = Tensor::allocate(node_.dtype, dims_);
    const Dims extents = evaluate(gather.extents, symbols_);
    for_each(size_, 8, [&](int64_t i) {
      const int64_t source = place_of(i, dims_, gather.index, operands_.subspan(1), extents);
      copy_element(result, i, operands_[0], source, width_);
    });
    return result;
  }

  Tensor operator()(const op::Scatter& scatter) const {
    const Tensor& updates = operands_[1];
    const Bytes& data = operands_[0].bytes;
    Tensor result{node_.dtype, dims_, Bytes::copy_of(data.data(), data.size())};
    const Dims extents = evaluate(scatter.extents, symbols_);
    const int64_t count = size_ == 0 ? 0 : updates.size();
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = place_of(i, updates.dims, scatter.index, operands_.subspan(2), extents);
      if (place < 0) continue;
      if (scatter.combine) {
        result.set(place, combine(*scatter.combine, result.get(place), updates.get(i)));
      } else {
        copy_element(result, place, updates, i, width_);
      }
    }
    return result;
  }

  Tensor operator()(const op::Concat& concat) const {
    Tensor result = Tensor::allocate(node_.dtype, dims_);
    if (size_ == 0) return result;
    const auto outer =
        static_cast<size_t>(element_count({dims_.begin(), dims_.begin() + concat.axis}));
    std::byte* end = result.bytes.mutable_data();
    for (size_t block = 0; block < outer; ++block) {
      for (const Tensor& part : operands_) {
        const size_t length = byte_size(part.dtype, part.size()) / outer;
        end = std::copy_n(part.bytes.data() + block * length, length, end);
      }
    }
    return result;
  }

  Tensor operator()(const op::Reduce& reduce) const {
    const Tensor& x = operands_[0];
    const int64_t length = element_count({x.dims.end() - reduce.axes, x.dims.end()});
    return tabulate(length, [&](int64_t row) {
      Scalar total = identity_of(reduce.combine, node_.dtype);
      for (int64_t i = 0; i < length; ++i) {
        total = combine(reduce.combine, total, x.get(row * length + i));
      }
      return total;
    });
  }

  Tensor operator()(const op::Scan& scan) const {
    const int64_t length = last_size(dims_);
    return by_rows(length, [&](const Tensor& result, int64_t row) {
      Scalar total = identity_of(scan.combine, node_.dtype);
      for (int64_t i = row * length; i < (row + 1) * length; ++i) {
        total = combine(scan.combine, total, operands_[0].get(i));
        result.set(i, total);
      }
    });
  }

  Tensor operator()(const op::Sort& sort) const {
    const Tensor& x = operands_[0];
    const auto precedes = [&](int64_t a, int64_t b) {
      const std::array pair = {x.get(a), x.get(b)};
      if (std::isnan(to_double(pair[1]))) return !std::isnan(to_double(pair[0]));
      return to_integer(apply_scalar(ScalarOp::less, x.dtype, DType::boolean, pair)) != 0;
    };
    const int64_t length = last_size(x.dims);
    const int64_t count = last_size(dims_);
    return by_rows(length, [&](const Tensor& result, int64_t row) {
      const int64_t first = row * length;
      Dims order(static_cast<size_t>(length));
      std::iota(order.begin(), order.end(), first);
      std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
        return sort.descending ? precedes(b, a) : precedes(a, b);
      });
      for (int64_t i = 0; i < count; ++i) result.set(row * count + i, order[i] - first);
    });
  }

  Tensor operator()(const op::Nms& rule) const {
    const int64_t classes = operands_[0].dims[2];
    const int64_t length = operands_[0].dims[1] * classes;
    return by_rows(length, [&](const Tensor& result, int64_t row) {
      const auto read = [&](const Tensor& tensor, int64_t first, std::span<float> values) {
        for (float& value : values) value = static_cast<float>(to_double(tensor.get(first++)));
      };
      const auto box_at = [&](int64_t position) {
        Corners box;
        read(operands_[1], (row * length + position) * 4, box);
        return box;
      };
      std::vector<float> scores(static_cast<size_t>(length));
      read(operands_[0], row * length, scores);
      Dims kept(static_cast<size_t>(dims_[1]));
      suppress_overlaps(rule, scores, classes, box_at, kept);
      for (int64_t i = 0; i < dims_[1]; ++i) result.set(row * dims_[1] + i, kept[i]);
    });
  }

  Tensor operator()(const op::MatMul& /*matmul*/) const {
    const std::vector<double> a = doubles_of(operands_[0]);
    const std::vector<double> b = doubles_of(operands_[1]);
    const int64_t m = dims_[dims_.size() - 2];
    const int64_t n = dims_.back();
    const int64_t k = operands_[0].dims.back();
    return tabulate(k, [&](int64_t i) {
      return dot(a.data() + i / n * k, b.data() + (i / n / m * n + i % n) * k, k);
    });
  }

  Tensor operator()(const op::PackedMatMul& op) const {
    const PackedFormat& format = op.format;
    const int64_t n = dims_[1];
    const int64_t k = operands_[0].dims[1];
    const auto number = [](const Tensor& tensor, int64_t i) { return to_double(tensor.get(i)); };
    const Tensor& codes = operands_[op.codes];
    const int64_t tile = format.tile_columns();
    std::vector<double> w(static_cast<size_t>(n * k));
    for (int part = 0; part < 8 / format.bits; ++part) {
      const Index at = format.code_at(variables_over(to_shape(codes.dims)), part);
      for_each(codes.size(), 16, [&](int64_t byte) {
        const Dims index = index_at(byte, codes.dims);
        const int64_t column = at[0].evaluate({}, index);
        const int64_t i = at[1].evaluate({}, index);
        if (column >= n || i >= k) return;
        const int64_t block =
            (index[0] * operands_[op.scales].dims[1] + i / format.block) * tile + column % tile;
        const int64_t code =
            to_integer(codes.get(byte)) >> part * format.bits & ((1 << format.bits) - 1);
        const double zero =
            format.common_zero ? *format.common_zero : number(operands_[op.zeros], block);
        w[column * k + i] = (static_cast<double>(code) - zero) *
                            number(operands_[op.scales], block) *
                            number(operands_[op.factors], column) *
                            (format.has_gains ? number(operands_.back(), i) : 1);
      });
    }
    const std::vector<double> a = doubles_of(operands_[0]);
    return tabulate(k, [&](int64_t i) { return dot(&a[i / n * k], &w[i % n * k], k); });
  }

  Tensor operator()(const op::Conv& conv) const {
    const Dims& x_dims = operands_[0].dims;
    const Dims& w_dims = operands_[1].dims;
    const std::vector<double> x = doubles_of(operands_[0]);
    const std::vector<double> w = doubles_of(operands_[1]);
    const Dims window(w_dims.begin() + 1, w_dims.end() - 1);
    const Dims pads = evaluate(conv.pads, symbols_);
    const int64_t taps = element_count(window);
    const int64_t outputs = dims_.back();
    const int64_t depth = w_dims.back();
    return by_rows(std::ssize(w), [&](const Tensor& result, int64_t pixel) {
      const Dims index = index_at(pixel * outputs, dims_);
      std::vector<double> sums(static_cast<size_t>(outputs));
      for (int64_t tap = 0; tap < taps; ++tap) {
        const Dims offset = index_at(tap, window);
        int64_t source = index[0];
        bool inside = true;
        for (size_t a = 0; a < window.size(); ++a) {
          const int64_t at =
              index[a + 1] * conv.strides[a] + offset[a] * conv.dilations[a] - pads[a];
          inside = inside && at >= 0 && at < x_dims[a + 1];
          source = source * x_dims[a + 1] + at;
        }
        for (int64_t o = 0; inside && o < outputs; ++o) {
          const int64_t group = o / (outputs / conv.groups);
          sums[o] += dot(x.data() + source * x_dims.back() + group * depth,
                         w.data() + (o * taps + tap) * depth, depth);
        }
      }
      for (int64_t o = 0; o < outputs; ++o) result.set(pixel * outputs + o, sums[o]);
    });
  }

  Tensor operator()(const op::Attention& attention) const {
    const std::vector<double> q = doubles_of(operands_[0]);
    const std::vector<double> k = doubles_of(operands_[1]);
    const std::vector<double> v = doubles_of(operands_[2]);
    const int64_t m = dims_[dims_.size() - 2];
    const int64_t n = operands_[3].dims.back();
    const int64_t d = operands_[0].dims.back();
    const int64_t e = dims_.back();
    constexpr double masked = -std::numeric_limits<double>::infinity();
    return by_rows(n * (d + e), [&](const Tensor& result, int64_t query) {
      const int64_t first_key = query / m * n;
      std::vector<double> scores(static_cast<size_t>(n));
      double highest = masked;
      for (int64_t j = 0; j < n; ++j) {
        const double scale = to_double(operands_[3].get(query * n + j));
        const double bias = to_double(operands_[4].get(query * n + j));
        const double scaled = dot(q.data() + query * d, k.data() + (first_key + j) * d, d) * scale;
        const bool is_masked = scale == 0 || bias < op::Attention::masking_bias;
        // In float32, as a huge bias must absorb the score.
        scores[j] = is_masked ? bias : static_cast<float>(scaled + bias);
        highest = std::max(highest, scores[j]);
      }
      std::vector<double> sums(static_cast<size_t>(e));
      double total = 0;
      for (int64_t j = 0; j < n; ++j) {
        const double weight = scores[j] == masked ? 0 : std::exp(scores[j] - highest);
        total += weight;
        for (int64_t i = 0; i < e; ++i) sums[i] += weight * v[(first_key + j) * e + i];
      }
      const bool is_zero = total == 0 || (attention.zeroes_nan_rows && std::isnan(total));
      for (int64_t i = 0; i < e; ++i) result.set(query * e + i, is_zero ? 0 : sums[i] / total);
    });
  }

 private:
  /// The result whose element at each position is `element(position)`.
  template <typename Element>
  Tensor tabulate(int64_t steps_each, const Element& element) const {
    Tensor result = Tensor::allocate(node_.dtype, dims_);
    for_each(size_, steps_each, [&](int64_t i) { result.set(i, element(i)); });
    return result;
  }

  /// The result whose rows (along the last axis) are each filled by `write(result, row)`.
  template <typename Write>
  Tensor by_rows(int64_t steps_each, const Write& write) const {
    Tensor result = Tensor::allocate(node_.dtype, dims_);
    const int64_t rows = size_ == 0 ? 0 : size_ / last_size(dims_);
    for_each(rows, steps_each, [&](int64_t row) { write(result, row); });
    return result;
  }

  Scalar combine(ReduceOp op, Scalar a, Scalar b) const {
    const DType dtype = is_float(node_.dtype) ? DType::f64 : node_.dtype;
    return apply_scalar(combiner(op), dtype, dtype, std::array{a, b});
  }

  /// The position in the data that element `i` of a gather or of a scatter's updates refers to.
  int64_t place_of(int64_t i, const Dims& dims, const Index& index,
                   std::span<const Tensor> positions, const Dims& extents) const {
    Dims variables = index_at(i, dims);
    for (size_t j = 0; j < positions.size(); ++j) {
      variables.push_back(
          std::max<int64_t>(0, std::min(to_integer(positions[j].get(i)), extents[j] - 1)));
    }
    const Dims& data_dims = operands_[0].dims;
    int64_t place = 0;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      const int64_t at = index[axis].evaluate(symbols_, variables);
      if (at < 0 && node_.is<op::Scatter>()) return -1;
      ensure(at >= 0 && at < data_dims[axis], "a gather or scatter stays in bounds");
      place = place * data_dims[axis] + at;
    }
    return place;
  }

  const Node& node_;
  std::span<const Tensor> operands_;
  std::span<const int64_t> symbols_;
  Dims dims_;
  int64_t size_;
  int64_t width_;
};

std::vector<int64_t> bind_symbols(const Graph& graph, const std::vector<Tensor>& inputs) {
  if (inputs.size() != graph.inputs.size()) {
    fail("the graph has {} inputs, but {} were given", graph.inputs.size(), inputs.size());
  }
  std::vector<int64_t> symbols(graph.symbols.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape& shape = graph.inputs[i].value->shape;
    for (size_t axis = 0; axis < std::min(shape.size(), inputs[i].dims.size()); ++axis) {
      const Atom* atom = shape[axis].as_atom();
      if (atom != nullptr && atom->kind == Atom::Kind::symbol) {
        symbols.at(atom->id) = inputs[i].dims[axis];
      }
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [name, value] = graph.inputs[i];
    if (inputs[i].dtype != value->dtype || inputs[i].dims != evaluate(value->shape, symbols)) {
      fail("input \"{}\" is {}{}, but the graph takes {}", name, dtype_name(inputs[i].dtype),
           to_string(to_shape(inputs[i].dims)), type_text(value));
    }
  }
  for (const Requirement& requirement : graph.requirements) {
    if (!requirement.holds(symbols)) fail("the inputs' shapes do not fit: {}", requirement.what);
  }
  return symbols;
}

}  // namespace

Tensor evaluate_node(const Node& node, std::span<const Tensor> operands,
                     std::span<const int64_t> symbols) {
  return std::visit(Evaluator(node, operands, symbols), node.op);
}

std::vector<Tensor> evaluate_graph(const Graph& graph, const std::vector<Tensor>& inputs) {
  const std::vector<int64_t> symbols = bind_symbols(graph, inputs);
  const std::vector<Value> nodes = graph.live_nodes();
  std::vector<int> uses_left(graph.node_count());
  for (const Value node : nodes) {
    for (const Value operand : node->operands) ++uses_left[operand->id];
  }
  for (const Port& output : graph.outputs) ++uses_left[output.value->id];

  std::vector<Tensor> values(graph.node_count());
  for (const Value node : nodes) {
    std::vector<Tensor> operands;
    for (const Value operand : node->operands) {
      operands.push_back(values[operand->id]);
      if (--uses_left[operand->id] == 0) values[operand->id] = {};
    }
    const auto* input = node->as<op::Input>();
    values[node->id] =
        input != nullptr ? inputs[input->position] : evaluate_node(*node, operands, symbols);
  }
  std::vector<Tensor> outputs;
  outputs.reserve(graph.outputs.size());
  for (const Port& output : graph.outputs) outputs.push_back(values[output.value->id]);
  return outputs;
}

}  // namespace quench
