// Part of dot_products.cpp, once for each instruction set. That defines the vector type `Sums`,
// `panel_vectors`, `format`, load_weights() and add_products().

constexpr int64_t lanes = sizeof(Sums) / sizeof(int32_t);
constexpr int64_t width = panel_vectors * lanes;
constexpr int64_t group_size = format == RowFormat::two_i16 ? 2 : 4;

void pack(const uint8_t* __restrict bytes, int64_t count, bool is_signed,
          std::byte* __restrict terms) {
  if constexpr (format == RowFormat::two_i16) {
    auto* out = reinterpret_cast<int16_t*>(terms);
    const int sign = is_signed ? 128 : 0;
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<int16_t>((bytes[i] ^ sign) - sign);
  } else {
    const int flip = is_signed == (format == RowFormat::four_i8) ? 0 : 128;
    for (int64_t i = 0; i < count; ++i) terms[i] = static_cast<std::byte>(bytes[i] ^ flip);
  }
}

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
void multiply_tile(const DotProduct& product, int64_t first_row) {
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

  const int64_t row_bytes = product.groups * 4;
  const std::byte* a = product.a + first_row * row_bytes;
  const int8_t* b = product.b;
  for (const std::byte* end = a + row_bytes; a != end; a += 4, b += width * group_size) {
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
  for (int64_t row = 0; row < product.rows; row += most_rows) {
    tiles[std::min(most_rows, product.rows - row) - 1](product, row);
  }
}

constexpr DotKernels kernels = {name, largest_weight, width, format, pack, multiply};
