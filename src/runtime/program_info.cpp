#include "runtime/program_info.h"

#include <algorithm>
#include <array>
#include <map>

namespace quench {
namespace {

/// By buffer.
using Sweeps = std::map<int, std::vector<Shape>>;

/// In floating point, since a count of operations may not fit an integer.
double sum_of_products(const std::vector<Shape>& shapes, std::span<const int64_t> symbols) {
  double sum = 0;
  for (const Shape& shape : shapes) {
    double count = 1;
    for (const Expr& size : shape) count *= static_cast<double>(size.evaluate(symbols));
    sum += count;
  }
  return sum;
}

void add_loads(Sweeps& sweeps, const std::vector<Instruction>& code, const Shape& shape) {
  for (const Instruction& instruction : code) {
    if (instruction.kind != Instruction::Kind::load) continue;
    sweeps[instruction.access.buffer].push_back(shape);
  }
}

std::string_view name_of(Math math) {
  constexpr std::array<std::string_view, 7> names = {"fp32", "tf32", "fp16", "bf16",
                                                     "int8", "int8", "fp8"};
  return names.at(static_cast<size_t>(math));
}

std::string_view name_of(DType dtype) {
  if (dtype == DType::f32) return "fp32";
  return dtype == DType::f16 ? "fp16" : dtype_name(dtype);
}

}  // namespace

RegionCost::RegionCost(const Region& region, std::span<const Buffer> buffers) {
  const Body& body = region.body;
  Sweeps sweeps;
  add_loads(sweeps, body.code, {body.rows, body.columns});
  for (const Store& store : body.stores) {
    sweeps[store.access.buffer].push_back({body.rows, store.per_row ? Expr(1) : body.columns});
    precision_ = name_of(buffers[store.access.buffer].dtype);
  }

  const auto add_operand = [&](const Strided& operand) {
    sweeps[operand.buffer].push_back(operand.shape);
  };
  if (const auto* matmul = std::get_if<MatMulTask>(&region.task)) {
    add_operand(matmul->a);
    add_operand(matmul->b);
    if (const auto& packed = matmul->packed) {
      for (const int buffer : {packed->scales, packed->zeros.value_or(packed->scales)}) {
        sweeps[buffer] = {{buffers[buffer].size}};
      }
    }
    products_ = {{body.rows, body.columns, matmul->a.shape.back()}};
    precision_ = name_of(matmul->math);
  } else if (const auto* conv = std::get_if<ConvTask>(&region.task)) {
    add_operand(conv->x);
    add_operand(conv->w);
    products_ = {conv->w.shape};  // Each row takes every weight once.
    products_.back().push_back(body.rows);
    precision_ = name_of(conv->math);
  } else if (const auto* attention = std::get_if<AttentionTask>(&region.task)) {
    const auto& [q, k, v, scale, bias, math, zeroes_nan_rows, k_copy, v_copy] = *attention;
    for (const Function* part : {&q, &k, &v, &scale, &bias}) {
      add_loads(sweeps, part->code, part->shape);
    }
    if (k_copy) sweeps[k_copy->buffer].push_back(k.shape);
    if (v_copy) sweeps[v_copy->buffer].push_back(v.shape);
    const Expr& keys = scale.shape.back();
    products_ = {{body.rows, keys, q.shape.back()}, {body.rows, keys, body.columns}};
    precision_ = name_of(math);
  } else if (const auto* scan = std::get_if<ScanTask>(&region.task)) {
    add_loads(sweeps, scan->operand.code, scan->operand.shape);
  } else if (const auto* sort = std::get_if<SortTask>(&region.task)) {
    add_loads(sweeps, sort->operand.code, sort->operand.shape);
  } else if (const auto* nms = std::get_if<NmsTask>(&region.task)) {
    add_loads(sweeps, nms->scores.code, nms->scores.shape);
  }

  for (auto& [buffer, shapes] : sweeps) {
    traffic_.push_back({buffers[buffer].dtype, buffers[buffer].size, std::move(shapes)});
  }
}

double RegionCost::operations(std::span<const int64_t> symbols) const {
  return 2 * sum_of_products(products_, symbols);
}

double RegionCost::bytes(std::span<const int64_t> symbols) const {
  double total = 0;
  for (const auto& [dtype, size, sweeps] : traffic_) {
    const auto whole = static_cast<double>(size.evaluate(symbols));
    total +=
        std::min(whole, sum_of_products(sweeps, symbols)) * static_cast<double>(byte_size(dtype));
  }
  return total;
}

}  // namespace quench
