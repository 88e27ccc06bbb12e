// Part of dot_products.cpp, once for each instruction set. That defines the vector type `Sums`,
// `panel_vectors`, `format`, load_weights() and add_products().

constexpr int64_t lanes = sizeof(Sums) / sizeof(int32_t);
constexpr int64_t width = panel_vectors * lanes;
constexpr int64_t group_size = format == RowFormat::two_i16 ? 2 : 4;

constexpr int64_t term_bytes = 4 / group_size;

template <int count>
HWY_INLINE void pack_terms(const uint8_t* __restrict from, bool is_signed,
                           std::byte* __restrict to) {
  using Term = std::conditional_t<format == RowFormat::two_i16, int16_t, uint8_t>;
  const int flip = is_signed == (format == RowFormat::four_i8) ? 0 : 128;
  const int excess = format == RowFormat::two_i16 ? flip : 0;
  auto* const terms = reinterpret_cast<Term*>(to);
  // Unrolled, it would not become one vector.
#pragma GCC unroll 1
  for (int i = 0; i < count; ++i) terms[i] = static_cast<Term>((from[i] ^ flip) - excess);
}

/// In steps of `step` terms, or fewer if the rows are shorter. The last overlaps the one before.
template <int step>
void pack_in_steps(const RowPacking rows) {
  if constexpr (step > 1) {
    if (rows.length < step) return pack_in_steps<step / 2>(rows);
  }
  for (int64_t row = 0; row < rows.rows; ++row) {
    const uint8_t* const from = rows.starts[row * rows.pitch] + rows.skip;
    std::byte* const to = rows.terms + row * rows.terms_pitch;
    for (int64_t next = 0; next < rows.length; next += step) {
      const int64_t at = std::min(next, rows.length - step);
      pack_terms<step>(from + at, rows.is_signed, to + at * term_bytes);
    }
  }
}

void pack(const RowPacking& rows) { pack_in_steps<sizeof(Sums) / term_bytes>(rows); }

HWY_INLINE Sums broadcast(const std::byte* from) {
  using Word [[gnu::may_alias]] = uint32_t;
  const Word& word = *reinterpret_cast<const Word*>(from);
  Sums words = Sums{} + word;
#if HWY_ARCH_X86
  // On Zen the integer broadcast takes a turn in a vector unit. That of floats is only a load.
  if constexpr (lanes > 4) asm("vbroadcastss %1, %0" : "=v"(words) : "m"(word));
#endif
  return words;
}

/// The loops over rows and vectors are unrolled, so that the sums stay in registers.
template <int rows>
void multiply_tile(const DotProduct& product, int64_t first_row, Lookahead ahead) {
  using Signed [[gnu::vector_size(sizeof(Sums))]] = int32_t;
  using Floats [[gnu::vector_size(sizeof(Sums))]] = float;
  using Unaligned [[gnu::vector_size(sizeof(Sums)), gnu::may_alias, gnu::aligned(4)]] = uint32_t;

  Sums sums[rows * panel_vectors];
#pragma GCC unroll 24
  for (int i = 0; i < rows * panel_vectors; ++i) {
    const int64_t at = (first_row + i / panel_vectors) * product.initial_pitch;
    sums[i] = *reinterpret_cast<const Unaligned*>(static_cast<const int32_t*>(product.initial) +
                                                  at + i % panel_vectors * lanes);
  }

  const int64_t row_bytes = product.a_pitch;
  const std::byte* a = product.a + first_row * row_bytes;
  const int8_t* b = product.b;
  for (const std::byte* end = a + product.groups * 4; a != end; a += 4, b += width * group_size) {
    ahead.fetch();
    Sums weights[panel_vectors];
#pragma GCC unroll 4
    for (int v = 0; v < panel_vectors; ++v) weights[v] = load_weights(b + v * lanes * group_size);
#pragma GCC unroll 6
    for (int r = 0; r < rows; ++r) {
      const Sums terms = broadcast(a + r * row_bytes);
#pragma GCC unroll 4
      for (int v = 0; v < panel_vectors; ++v) {
        sums[r * panel_vectors + v] = add_products(sums[r * panel_vectors + v], terms, weights[v]);
      }
    }
  }

  const bool as_floats = product.as_floats;
  const int64_t pitch = product.pitch;
  int32_t* const out = static_cast<int32_t*>(product.sums) + first_row * pitch;
#pragma GCC unroll 24
  for (int i = 0; i < rows * panel_vectors; ++i) {
    const auto floats = __builtin_convertvector(reinterpret_cast<Signed>(sums[i]), Floats);
    *reinterpret_cast<Unaligned*>(out + i / panel_vectors * pitch + i % panel_vectors * lanes) =
        as_floats ? reinterpret_cast<Sums>(floats) : sums[i];
  }
}

void multiply(const DotProduct& product) {
  static constexpr std::array tiles = {multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
                                       multiply_tile<4>, multiply_tile<5>, multiply_tile<6>};
  constexpr auto most_rows = static_cast<int64_t>(tiles.size());
  const int64_t count = (product.rows + most_rows - 1) / most_rows;
  if (count == 0) return;
  Lookahead ahead(product, width * group_size, count);
  // The tiles share the rows evenly, as very few rows cannot hide the latency.
  for (int64_t left = count, row = 0; left > 0; --left, ahead.skip(product.groups)) {
    const int64_t rest = product.rows - row;
    const int64_t rows = rest > left * (most_rows - 1) ? most_rows : rest / left;
    tiles[rows - 1](product, row, ahead);
    row += rows;
  }
}

constexpr DotKernels kernels = {name, largest_weight, width, format, pack, multiply};
