// Part of simd.cpp: the inner loops of products with packed weights.

/// Calls `use(k, vector, weights)` for `vectors` vectors of columns, in the order of k.
template <int bits, int vectors, typename Use>
HWY_INLINE void for_each_weight(const PackedSlice& slice, int64_t column, Use use) {
  constexpr int run = 32 / bits;
  constexpr int64_t pitch = PackedSlice::tile_columns;
  /// In runs. The processor's own prefetching stops at each page.
  constexpr int64_t ahead = 16;
  const auto* words = reinterpret_cast<const int32_t*>(slice.words) + column;
  for (int64_t k = 0, at = column; k < slice.length; at += pitch) {
    V scales[vectors];
    V zeros[vectors];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) {
      scales[v] = hn::Mul(hn::LoadU(d, slice.scales + at + v * lanes),
                          hn::LoadU(d, slice.factors + column + v * lanes));
      zeros[v] = slice.zeros != nullptr ? hn::LoadU(d, slice.zeros + at + v * lanes)
                                        : hn::Set(d, slice.common_zero);
    }
    for (const int64_t end = std::min(k + slice.block, slice.length); k < end; k += run) {
#pragma GCC unroll 4
      for (int i = 0; i < vectors * lanes; i += line) {
        __builtin_prefetch(words + ahead * pitch + i);
      }
#pragma GCC unroll 32
      for (int i = 0; i < run * vectors; ++i) {
        const int v = i % vectors;
        const auto shifted =
            hn::ShiftRightSame(hn::LoadU(d_int, words + v * lanes), i / vectors * bits);
        const V code = hn::ConvertTo(d, hn::And(shifted, hn::Set(d_int, (1 << bits) - 1)));
        use(k + i / vectors, v, hn::Mul(hn::Sub(code, zeros[v]), scales[v]));
      }
      words += pitch;
    }
  }
}

struct PanelWriter {
  float* panel;
  HWY_INLINE void operator()(int64_t k, int vector, V weights) const {
    hn::StoreU(weights, d, panel + (k * panel_vectors + vector) * lanes);
  }
};

void expand_packed(const PackedSlice& slice, float* panel) {
  if (slice.bits == 4) return for_each_weight<4, panel_vectors>(slice, 0, PanelWriter{panel});
  for_each_weight<8, panel_vectors>(slice, 0, PanelWriter{panel});
}

constexpr int direct_vectors = 4;

template <int rows>
struct DirectMultiplier {
  Tile<rows, direct_vectors>& tile;
  const float* starts[rows];
  HWY_INLINE void operator()(int64_t k, int vector, V weights) const {
#pragma GCC unroll 2
    for (int r = 0; r < rows; ++r) tile.add_product(r, vector, hn::Set(d, starts[r][k]), weights);
  }
};

template <int bits, int rows>
void multiply_directly(const PackedSlice& slice, const PanelProduct& product) {
  for (int64_t column = 0; column < product.columns; column += direct_vectors * lanes) {
    Tile<rows, direct_vectors> tile(product, 0, column);
    DirectMultiplier<rows> multiplier = {tile, {}};
    for (int r = 0; r < rows; ++r) multiplier.starts[r] = product.a.starts[r] + product.a.skip;
    for_each_weight<bits, direct_vectors>(slice, column, multiplier);
    tile.store();
  }
}

void multiply_packed(const PackedSlice& slice, const PanelProduct& product) {
  static constexpr std::array kernels = {multiply_directly<4, 1>, multiply_directly<4, 2>,
                                         multiply_directly<8, 1>, multiply_directly<8, 2>};
  kernels[slice.bits / 8 * most_direct_rows + product.a.count - 1](slice, product);
}

constexpr PackedKernels packed_kernels = {expand_packed, multiply_packed};
