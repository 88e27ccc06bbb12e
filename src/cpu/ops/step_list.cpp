#include "cpu/ops/step_list.h"

#include <algorithm>
#include <cstring>

#include "cpu/tiles/loops.h"

namespace quench::cpu {
namespace {

bool has_symbols(const Expr& expr) {
  bool found = false;
  for_each_atom(expr, [&](const Atom& atom) { found |= atom.kind == Atom::Kind::symbol; });
  return found;
}

Nest copy_nest(const Shape& shape, const Access& source, int target) {
  const Instruction load{.kind = Instruction::Kind::load, .access = source};
  return {shape, 0, {load}, {Store{{target, flatten(variables_over(shape), shape)}}}};
}

Bytes gather_now(const Shape& shape, Access source, const Tensor& constant) {
  Bytes gathered = Bytes::allocate(byte_size(DType::f32, product(shape).constant()));
  const std::array buffers = {Buffer{.dtype = constant.dtype, .size = constant.size()},
                              Buffer{.size = product(shape)}};
  const std::array memory = {constant.bytes.mutable_data(), gathered.mutable_data()};
  std::vector<Scratch> scratch(thread_count());
  source.buffer = 0;
  make_loops(copy_nest(shape, source, 1), buffers)->run({{}, memory, scratch});
  return gathered;
}

}  // namespace

Weight Packing::pack(const Tensor& constant, const Digest& digest, WeightStore& store) const {
  if (!shape) return store.share(digest, [&] { return Bytes::copy_of(constant.bytes.text()); });
  const std::string key =
      fmt::format("{} {} {} {} {} {}", name, digest.hex(), dtype_name(constant.dtype),
                  to_string(*shape), source.offset, to_string(source.guard));
  return store.share(digest_of(key), [&] {
    const Bytes gathered = gather_now(*shape, source, constant);
    return make ? make(reinterpret_cast<const float*>(gathered.data())) : gathered;
  });
}

StepList::StepList(std::vector<Buffer> buffers, WeightStore& store)
    : buffers_(std::move(buffers)), store_(store) {
  for (Buffer& buffer : buffers_) {
    if (!buffer.constant.bytes.empty()) buffer.constant = convert(buffer.constant, buffer.dtype);
  }
}

const Digest& StepList::digest_of_constant(int buffer) {
  const auto [known, is_new] = digests_.try_emplace(buffer);
  if (is_new) known->second = digest_of(buffers_[buffer].constant.bytes.text());
  return known->second;
}

void StepList::pack(int target, Packing packing) {
  const int source = packing.source.buffer;
  weights_[target] = packing.pack(buffers_[source].constant, digest_of_constant(source), store_);
  packings_[target] = std::move(packing);
}

bool StepList::relies_on(const Condition& condition) {
  const bool holds = condition.holds(buffers_[condition.buffer].constant);
  if (holds) conditions_.push_back(condition);
  return holds;
}

int StepList::gather(const Shape& shape, const Access& source) {
  const auto target = static_cast<int>(buffers_.size());
  add_temporary(product(shape));
  const Buffer& from = buffers_[source.buffer];
  if (from.kind != Buffer::Kind::constant || !static_dims(shape) || has_symbols(source.offset) ||
      std::ranges::any_of(source.guard, has_symbols)) {
    add(make_loops(copy_nest(shape, source, target), buffers_));
    return target;
  }
  buffers_[target].kind = Buffer::Kind::constant;
  pack(target, {source, shape});
  return target;
}

int StepList::derive(const Shape& shape, const Access& source, std::string_view name,
                     const std::function<Bytes(const float* gathered)>& make) {
  const auto target = static_cast<int>(buffers_.size());
  pack(target, {source, shape, std::string(name), make});
  const auto size = static_cast<int64_t>(weights_[target]->size() / sizeof(float));
  buffers_.push_back({.kind = Buffer::Kind::constant, .size = size});
  return target;
}

StepList::Result StepList::finish() && {
  for (const StepPtr& step : steps_) {
    for (const int buffer : step->buffers()) {
      if (buffers_[buffer].kind != Buffer::Kind::constant || weights_.contains(buffer)) continue;
      const Bytes& bytes = buffers_[buffer].constant.bytes;
      const bool is_aligned = reinterpret_cast<uintptr_t>(bytes.data()) % alignof(int64_t) == 0;
      if (store_.borrows() && is_aligned) {
        weights_[buffer] = std::make_shared<const Bytes>(bytes);
      } else {
        pack(buffer, {.source = {buffer}});
      }
    }
  }
  std::vector<Weight> weights(buffers_.size());
  for (const auto& [buffer, weight] : weights_) weights[buffer] = weight;
  for (Buffer& buffer : buffers_) buffer.constant = {};
  return {std::move(steps_), std::move(buffers_), std::move(weights), std::move(packings_),
          std::move(conditions_)};
}

}  // namespace quench::cpu
