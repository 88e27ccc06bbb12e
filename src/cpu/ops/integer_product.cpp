#include "cpu/ops/integer_product.h"

#include <algorithm>

namespace quench::cpu {
namespace {

/// A stretch of one panel stays in the first-level cache, and a stretch of a block's rows in the
/// second. Tiles take long to load and store, so they have longer stretches.
int64_t most_terms(const DotKernels& kernels) {
  const int64_t panel_bytes = kernels.multiple > 1 ? 32768 : 16384;
  return std::min(256 * kernels.group_size(), panel_bytes / kernels.panel_width);
}

bool has_7_bits(const Tensor& weights) {
  const auto* bytes = reinterpret_cast<const int8_t*>(weights.bytes.data());
  return std::all_of(bytes, bytes + weights.size(),
                     [](int8_t w) { return std::abs(w) <= largest_7_bit_weight; });
}

const DotKernels& best_kernels_for(StepList& steps, int weights) {
  const std::vector<const DotKernels*> supported = supported_dot_kernels(simd().name);
  return **std::ranges::find_if(supported, [&](const DotKernels* kernels) {
    return kernels->largest_weight != largest_7_bit_weight ||
           steps.relies_on({weights, has_7_bits});
  });
}

/// A panel starts with an int32 for each column, which undoes the shift of the rows' terms.
int64_t panel_header_bytes(const DotKernels& kernels) {
  return kernels.panel_width * int64_t{sizeof(int32_t)};
}

int64_t panel_bytes(const DotKernels& kernels, int64_t depth) {
  return panel_header_bytes(kernels) +
         round_up(depth, kernels.group_size() * kernels.multiple) * kernels.panel_width;
}

Bytes pack_weights(const DotKernels& kernels, const float* weights, int64_t columns, int64_t depth,
                   int shift) {
  const int64_t width = kernels.panel_width;
  const int64_t group = kernels.group_size();
  Bytes packed = Bytes::allocate(divide_up(columns, width) * panel_bytes(kernels, depth));
  std::fill_n(packed.mutable_data(), packed.size(), std::byte{0});
  for (int64_t column = 0; column < columns; ++column, weights += depth) {
    std::byte* const panel = packed.mutable_data() + column / width * panel_bytes(kernels, depth);
    auto* out =
        reinterpret_cast<int8_t*>(panel + panel_header_bytes(kernels)) + column % width * group;
    int64_t total = 0;
    for (int64_t k = 0; k < depth; k += group, out += width * group) {
      for (int64_t i = 0; i < std::min(group, depth - k); ++i) {
        out[i] = static_cast<int8_t>(weights[k + i]);
        total += out[i];
      }
    }
    reinterpret_cast<int32_t*>(panel)[column % width] = static_cast<int32_t>(-shift * total);
  }
  return packed;
}

/// Joins `count` terms of each row, from term `first` on. What fills the last group is arbitrary,
/// as its weights are zero.
void pack_rows(const DotKernels& kernels, const Product<uint8_t>& product,
               const uint8_t* const* starts, int64_t rows, int64_t first, int64_t count,
               bool is_signed, std::byte* packed, int64_t row_bytes) {
  const int64_t term_bytes = 4 / kernels.group_size();
  for (int64_t done = 0; done < count;) {
    const int64_t segment = (first + done) / product.length;
    const int64_t skip = (first + done) % product.length;
    const int64_t length = std::min(product.length - skip, count - done);
    kernels.pack({starts + segment, product.segments, rows, skip, length, is_signed,
                  packed + done * term_bytes, row_bytes});
    done += length;
  }
}

}  // namespace

bool suits_integer_kernels(Math math, const Strided& a, const Strided& b,
                           std::span<const Buffer> buffers) {
  return is_integer(math) && buffers[b.buffer].kind == Buffer::Kind::constant &&
         b.offset.is_constant() && (a.strides.back() == 1 || a.shape.back() == 1);
}

IntegerPanels::IntegerPanels(StepList& steps, const Strided& b, Math math)
    : kernels_(best_kernels_for(steps, b.buffer)),
      tactic_(fmt::format("int8 gemm {}", kernels_.name)),
      has_signed_rows_(math == Math::i8) {
  const int shift = kernels_.shift(has_signed_rows_);
  buffer_ = steps.derive(b.shape, access_of(b), fmt::format("{} {}", tactic_, shift),
                         [this, shape = b.shape, shift](const float* weights) {
                           return pack_weights(kernels_, weights, shape.rbegin()[1].constant(),
                                               shape.back().constant(), shift);
                         });
}

void IntegerPanels::multiply(const Product<uint8_t>& product, const Epilogue& body,
                             const Frame& frame) const {
  const int64_t width = kernels_.panel_width;
  const int64_t group = kernels_.group_size();
  const int64_t depth = product.segments * product.length;
  const int64_t stretch = even_extent(depth, most_terms(kernels_), 16 * group);
  const int64_t row_bytes = pitch_for(divide_up(stretch, group)) * 4;
  const int64_t panel_pitch = panel_bytes(kernels_, depth);
  // Few terms take little time beside the body, which then wants its sums in the nearest cache.
  const int64_t most_rows = depth <= 128 ? 48 : Results().most_rows;
  const Results results{.rows = product.rows,
                        .columns = product.columns,
                        .depth = depth / 4,  // What the time is like.
                        .column_multiple = width,
                        .row_multiple = kernels_.multiple,
                        .most_rows = most_rows};

  run_blocks(results, body, frame, [&](const ResultBlock& block, Scratch& scratch) {
    const PanelProduct& sums = block.sums;
    const int64_t rows = sums.a.count;
    auto* starts = scratch.take<const uint8_t*>(rows * product.segments);
    product.locate(0, block.row, rows, starts, scratch);
    auto* packed = scratch.take<std::byte>(round_up(rows, kernels_.multiple) * row_bytes);
    const auto* const panels = reinterpret_cast<const int8_t*>(frame.buffers[buffer_]) +
                               block.column / width * panel_pitch;
    if (kernels_.begin != nullptr) kernels_.begin();
    for (int64_t first = 0; first < depth; first += stretch) {
      const int64_t count = std::min(stretch, depth - first);
      pack_rows(kernels_, product, starts, rows, first, count, has_signed_rows_, packed, row_bytes);
      const int64_t start = panel_header_bytes(kernels_) + first * width;
      const int8_t* panel = panels;
      for (int64_t column = 0; column < sums.columns; column += width, panel += panel_pitch) {
        const bool is_last = first + count == depth;
        kernels_.multiply(
            {.a = packed,
             .a_pitch = row_bytes,
             .rows = rows,
             .groups = divide_up(count, group),
             .b = panel + start,
             .initial = first == 0 ? static_cast<const void*>(panel) : sums.c + column,
             .initial_pitch = first == 0 ? 0 : sums.c_pitch,
             .sums = sums.c + column,
             .pitch = sums.c_pitch,
             .as_floats = is_last,
             .upcoming = column + width < sums.columns ? panel + panel_pitch + start
                         : is_last                     ? nullptr
                                                       : panels + start + count * width});
      }
    }
    if (kernels_.end != nullptr) kernels_.end();
  });
}

}  // namespace quench::cpu
