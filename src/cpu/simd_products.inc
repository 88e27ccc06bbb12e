// Part of simd.cpp: the inner loops of products and of attention.

/// The micro-kernel's accumulators fill most of the registers: 24 of 32, or 12 of 16.
constexpr int panel_vectors = HWY_TARGET == HWY_AVX3 ? 4 : 2;
constexpr int64_t line = 64 / sizeof(float);

/// Sums in registers. Its loops are unrolled, or they would not stay there.
template <int rows, int vectors>
class Tile {
 public:
  HWY_INLINE Tile(const PanelProduct& product, int64_t row, int64_t column)
      : product_(product), row_(row), column_(column) {
#pragma GCC unroll 24
    for (V& sum : sums_) sum = hn::Zero(d);
  }

  HWY_INLINE void add_product(int row, int vector, V a, V b) {
    sums_[row * vectors + vector] = hn::MulAdd(a, b, sums_[row * vectors + vector]);
  }

  /// Starts to fetch what `store` will touch.
  HWY_INLINE void prepare() const {
    if (product_.finish == nullptr) return;
    for (const Finish::Rows& addend : product_.finish->addends) fetch(addend);
    fetch(product_.finish->out);
  }

  HWY_INLINE void store() {
    Finish::Rows target = {product_.c, product_.c_pitch};
    if (product_.accumulate) add(target);
    if (const Finish* finish = product_.finish) {
      for (const Finish::Rows& addend : finish->addends) {
        if (addend.data != nullptr) add(addend);
      }
      if (finish->least) bound<ScalarOp::max>(*finish->least);
      if (finish->greatest) bound<ScalarOp::min>(*finish->greatest);
      if (finish->out.data != nullptr) target = finish->out;
    }
#pragma GCC unroll 24
    for (int i = 0; i < rows * vectors; ++i) hn::StoreU(sums_[i], d, address(target, i));
  }

 private:
  HWY_INLINE float* address(const Finish::Rows& matrix, int i) const {
    return matrix.data + (row_ + i / vectors) * matrix.pitch + column_ + i % vectors * lanes;
  }

  HWY_INLINE void fetch(const Finish::Rows& matrix) const {
    if (matrix.data == nullptr || matrix.pitch == 0) return;
#pragma GCC unroll 24
    for (int i = 0; i < rows * vectors; ++i) {
      if (i % vectors * lanes % line == 0) __builtin_prefetch(address(matrix, i));
    }
  }

  HWY_INLINE void add(const Finish::Rows& matrix) {
#pragma GCC unroll 24
    for (int i = 0; i < rows * vectors; ++i) {
      sums_[i] = hn::Add(sums_[i], hn::LoadU(d, address(matrix, i)));
    }
  }

  template <ScalarOp op>
  HWY_INLINE void bound(float limit) {
#pragma GCC unroll 24
    for (V& sum : sums_) sum = compute<op>(sum, hn::Set(d, limit));
  }

  const PanelProduct& product_;
  int64_t row_;
  int64_t column_;
  V sums_[rows * vectors];
};

/// A tile's share of the next panel. It is fetched bit by bit, since a burst would stall the
/// kernel.
struct Lookahead {
  uintptr_t address;
  uintptr_t step;  ///< For each line that the kernel reads.
};

template <int rows, int vectors>
void multiply_tile(const PanelProduct& product, int64_t first_row, Lookahead ahead) {
  Tile<rows, vectors> tile(product, first_row, 0);
  tile.prepare();

  const IndirectRows& a = product.a;
  const float* b = product.b;
  const int64_t b_pitch = product.b_pitch;
  const int64_t end = a.skip + a.length;
  for (int64_t segment = 0; segment < a.segments; ++segment) {
    const float* starts[rows];
#pragma GCC unroll 6
    for (int r = 0; r < rows; ++r) starts[r] = a.starts[(first_row + r) * a.pitch + segment];
#pragma GCC unroll 2
    for (int64_t k = a.skip; k < end; ++k, b += b_pitch) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < panel_vectors * lanes; i += line, ahead.address += ahead.step) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
      }
      V weights[vectors];
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) weights[v] = hn::LoadU(d, b + v * lanes);
#pragma GCC unroll 6
      for (int r = 0; r < rows; ++r) {
        const V x = hn::Set(d, starts[r][k]);
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v) tile.add_product(r, v, x, weights[v]);
      }
    }
  }
  tile.store();
}

template <int... shapes>
constexpr auto tile_kernels(std::integer_sequence<int, shapes...> /*unused*/) {
  return std::array{multiply_tile<shapes % kernel_rows + 1, shapes / kernel_rows + 1>...};
}

void multiply(const PanelProduct& product) {
  static constexpr auto kernels =
      tile_kernels(std::make_integer_sequence<int, kernel_rows * panel_vectors>());
  const int64_t vectors = (product.columns + lanes - 1) / lanes;
  const int64_t count = product.a.count;
  const int64_t tiles = (count + kernel_rows - 1) / kernel_rows;
  if (tiles == 0) return;
  const bool fetches = product.upcoming != nullptr;
  const int64_t lines = product.a.segments * product.a.length * panel_vectors * lanes / line;
  Lookahead ahead = {reinterpret_cast<uintptr_t>(fetches ? product.upcoming : product.b),
                     fetches ? (line * sizeof(float) + tiles - 1) / tiles : 0};
  for (int64_t left = tiles, row = 0; left > 0; --left, ahead.address += lines * ahead.step) {
    // The tiles share the rows evenly, as very few rows cannot hide the latency.
    const int64_t rows =
        count - row > left * (kernel_rows - 1) ? kernel_rows : (count - row) / left;
    kernels[(vectors - 1) * kernel_rows + rows - 1](product, row, ahead);
    row += rows;
  }
}

template <int rows, int vectors>
HWY_INLINE void multiply_channels(const PanelProduct& product, int64_t row, int64_t channel) {
  Tile<rows, vectors> tile(product, row, channel);
  tile.prepare();
  const IndirectRows& a = product.a;
  const float* const* starts = a.starts + row * a.pitch;
  const float* b = product.b + channel;
  for (int64_t segment = 0; segment < a.segments; ++segment, b += product.b_pitch) {
#pragma GCC unroll 6
    for (int r = 0; r < rows; ++r) {
      const float* x = starts[r * a.pitch + segment] + a.skip + channel;
#pragma GCC unroll 2
      for (int v = 0; v < vectors; ++v) {
        tile.add_product(r, v, hn::LoadU(d, x + v * lanes), hn::LoadU(d, b + v * lanes));
      }
    }
  }
  tile.store();
}

template <int rows>
HWY_INLINE void multiply_pixels(const PanelProduct& product, int64_t row) {
  const int64_t channels = product.a.length;
  int64_t j = 0;
  for (; j + 2 * lanes <= channels; j += 2 * lanes) multiply_channels<rows, 2>(product, row, j);
  // The last vector overlaps the one before, so as not to read past the channels.
  for (; j < channels; j += lanes) {
    multiply_channels<rows, 1>(product, row, std::min(j, channels - lanes));
  }
}

void multiply_depthwise(const PanelProduct& product) {
  const IndirectRows& a = product.a;
  int64_t row = 0;
  if (a.length >= lanes) {
    for (; row + kernel_rows <= a.count; row += kernel_rows)
      multiply_pixels<kernel_rows>(product, row);
    for (; row < a.count; ++row) multiply_pixels<1>(product, row);
  }
  for (; row < a.count; ++row) {
    for (int64_t j = 0; j < a.length; ++j) {
      float sum = 0;
      for (int64_t s = 0; s < a.segments; ++s) {
        sum += a.starts[row * a.pitch + s][a.skip + j] * product.b[s * product.b_pitch + j];
      }
      product.c[row * product.c_pitch + j] = sum;
    }
  }
}

void finish(const PanelProduct& product) {
  PanelProduct whole = product;
  whole.accumulate = true;
  for (int64_t row = 0; row < whole.a.count; ++row) {
    int64_t j = 0;
    for (; j + 4 * lanes <= whole.columns; j += 4 * lanes) Tile<1, 4>(whole, row, j).store();
    for (; j < whole.columns; j += lanes) Tile<1, 1>(whole, row, j).store();
  }
}

bool soften(float* scores, int64_t count, SoftmaxState& state, float* totals, int64_t total_count) {
  for (int64_t i = count; i % lanes != 0; ++i) scores[i] = -infinity;
  // A NaN may be missed here, but reaches the sum through its own weight.
  V greatest = hn::Set(d, state.max);
  for (int64_t i = 0; i < count; i += lanes) greatest = hn::Max(greatest, hn::LoadU(d, scores + i));
  const float max = hn::GetLane(hn::MaxOfLanes(d, greatest));
  const V shift = hn::Set(d, max == -infinity ? 0.0F : max);

  V sums = hn::Zero(d);
  for (int64_t i = 0; i < count; i += lanes) {
    const V weights = exp_or_zero(hn::Sub(hn::LoadU(d, scores + i), shift));
    hn::StoreU(weights, d, scores + i);
    sums = hn::Add(sums, weights);
  }
  if (max != state.max && state.sum != 0) {
    const V decay = exp_or_zero(hn::Sub(hn::Set(d, state.max), shift));
    for (int64_t i = 0; i < total_count; i += lanes) {
      hn::StoreU(hn::Mul(hn::LoadU(d, totals + i), decay), d, totals + i);
    }
    state.sum *= hn::GetLane(decay);
  }
  const float sum = hn::GetLane(hn::SumOfLanes(d, sums));
  state = {max, state.sum + sum};
  return sum != 0;
}
