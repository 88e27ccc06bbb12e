// Part of simd.cpp: the inner loops of products and of attention.

/// The micro-kernel's accumulators fill most of the registers: 24 of 32, or 12 of 16.
constexpr int panel_vectors = HWY_TARGET == HWY_AVX3 ? 4 : 2;
constexpr int kernel_rows = 6;

template <int rows, int vectors>
void multiply_tile(const PanelProduct& product, int64_t first_row) {
  V sums[rows][vectors];
#pragma GCC unroll 24
  for (int i = 0; i < rows * vectors; ++i) sums[i / vectors][i % vectors] = hn::Zero(d);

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
      V weights[vectors];
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) weights[v] = hn::LoadU(d, b + v * lanes);
#pragma GCC unroll 6
      for (int r = 0; r < rows; ++r) {
        const V x = hn::Set(d, starts[r][k]);
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v) sums[r][v] = hn::MulAdd(x, weights[v], sums[r][v]);
      }
    }
  }

  float* const c = product.c + first_row * product.c_pitch;
  const int64_t c_pitch = product.c_pitch;
  const bool accumulate = product.accumulate;
#pragma GCC unroll 24
  for (int i = 0; i < rows * vectors; ++i) {
    float* const at = c + i / vectors * c_pitch + i % vectors * lanes;
    const V sum = sums[i / vectors][i % vectors];
    hn::StoreU(accumulate ? hn::Add(sum, hn::LoadU(d, at)) : sum, d, at);
  }
}

template <int... shapes>
constexpr auto tile_kernels(std::integer_sequence<int, shapes...> /*unused*/) {
  return std::array{multiply_tile<shapes % kernel_rows + 1, shapes / kernel_rows + 1>...};
}

void multiply(const PanelProduct& product) {
  static constexpr auto kernels =
      tile_kernels(std::make_integer_sequence<int, kernel_rows * panel_vectors>());
  constexpr int64_t line = 64 / sizeof(float);
  const int64_t vectors = (product.columns + lanes - 1) / lanes;
  const int64_t count = product.a.count;
  const int64_t tiles = (count + kernel_rows - 1) / kernel_rows;
  // With one tile there is nothing to hide a fetch behind.
  const bool fetches = product.upcoming != nullptr && tiles > 1;
  const int64_t share =
      fetches ? product.a.segments * product.a.length * product.b_pitch / tiles : 0;
  for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
    for (int64_t i = 0; i < share; i += line) {
      __builtin_prefetch(product.upcoming + tile * share + i, 0, 2);
    }
    // The last two tiles share their rows evenly, as very few rows cannot hide the latency.
    const int64_t rows =
        tile == tiles - 2 ? (count - row + 1) / 2 : std::min<int64_t>(kernel_rows, count - row);
    kernels[(vectors - 1) * kernel_rows + rows - 1](product, row);
    row += rows;
  }
}

template <int vectors>
HWY_INLINE void multiply_channels(const PanelProduct& product, int64_t row, int64_t first) {
  V sums[vectors];
#pragma GCC unroll 8
  for (V& sum : sums) sum = hn::Zero(d);
  const float* const* starts = product.a.starts + row * product.a.pitch;
  const float* b = product.b + first;
  for (int64_t segment = 0; segment < product.a.segments; ++segment, b += product.b_pitch) {
    const float* x = starts[segment] + product.a.skip + first;
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) {
      sums[v] = hn::MulAdd(hn::LoadU(d, x + v * lanes), hn::LoadU(d, b + v * lanes), sums[v]);
    }
  }
  float* const c = product.c + row * product.c_pitch + first;
#pragma GCC unroll 8
  for (int v = 0; v < vectors; ++v) hn::StoreU(sums[v], d, c + v * lanes);
}

void multiply_depthwise(const PanelProduct& product) {
  const IndirectRows& a = product.a;
  for (int64_t row = 0; row < a.count; ++row) {
    int64_t j = 0;
    for (; j + 8 * lanes <= a.length; j += 8 * lanes) multiply_channels<8>(product, row, j);
    for (; j + 2 * lanes <= a.length; j += 2 * lanes) multiply_channels<2>(product, row, j);
    if (a.length >= lanes) {
      // The last vector overlaps the one before, so as not to read past the channels.
      for (; j < a.length; j += lanes) {
        multiply_channels<1>(product, row, std::min(j, a.length - lanes));
      }
    }
    for (; j < a.length; ++j) {
      float sum = 0;
      for (int64_t s = 0; s < a.segments; ++s) {
        sum += a.starts[row * a.pitch + s][a.skip + j] * product.b[s * product.b_pitch + j];
      }
      product.c[row * product.c_pitch + j] = sum;
    }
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
