#include "ir/packed_format.h"

#include <bit>

namespace quench {

bool PackedFormat::is_valid() const {
  const int zero = common_zero.value_or(0);
  return layout <= Layout::fragments && (bits == 4 || bits == 8) && block >= least_block &&
         block <= most_block && std::has_single_bit(static_cast<uint64_t>(block)) && zero >= 0 &&
         zero < 1 << bits && (layout == Layout::fragments || !has_gains);
}

Shape PackedFormat::codes_shape(int64_t n, int64_t k) const {
  const int64_t line = layout == Layout::words ? 4 : 64;
  return {ceil_div(n, tile_columns()), ceil_div(k, run()), tile_columns() * run() * bits / 8 / line,
          line};
}

Shape PackedFormat::blocks_shape(int64_t n, int64_t k) const {
  return {ceil_div(n, tile_columns()), ceil_div(padded_k(k), block), tile_columns()};
}

Index PackedFormat::code_at(const Index& byte, int part) const {
  const Expr n = byte[0] * tile_columns();
  const Expr k = byte[1] * run();
  const Expr& line = byte[2];
  if (layout == Layout::words) return {n + line, k + byte[3] * (8 / bits) + part};
  // The thread of a quad, the fragment, the half of its word, and the byte in that.
  const Index at = unflatten(byte[3], to_shape({4, 4, 2, 2}));
  return {n + mod(line, 8) * 2 + floor_div(line, 8) + part,
          k + at[1] * 16 + at[3] * 8 + at[0] * 2 + at[2]};
}

std::string to_string(const PackedFormat& format) {
  return fmt::format("{} of {} bits, blocks of {}, {}{}",
                     format.layout == PackedFormat::Layout::words ? "words" : "fragments",
                     format.bits, format.block,
                     format.common_zero ? fmt::format("zero {}", *format.common_zero) : "zeros",
                     format.has_gains ? ", gains" : "");
}

}  // namespace quench
