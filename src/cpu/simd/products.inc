// Part of simd.cpp: the inner loops of products and of attention.

/// The micro-kernel's accumulators fill most of the registers: 24 of 32, or 12 of 16.
constexpr int panel_vectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int64_t line = 64 / sizeof(float);

/// These two touch no memory beyond `count` lanes.
HWY_INLINE V load_first(const float* from, int64_t count) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  return hn::MaskedLoad(hn::FirstN(d, count), d, from);
#else
  if (count == lanes) return hn::LoadU(d, from);
  float part[lanes] = {};
  std::copy_n(from, count, part);
  return hn::LoadU(d, part);
#endif
}

HWY_INLINE void store_first(V x, float* to, int64_t count) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  hn::BlendedStore(x, hn::FirstN(d, count), d, to);
#else
  float part[lanes];
  hn::StoreU(x, d, part);
  std::copy_n(part, count, to);
#endif
}

/// The limit is no NaN, so one comparison lets a NaN in `x` through.
template <ScalarOp op>
HWY_INLINE V bounded(V x, float limit) {
  const V edge = hn::Set(d, limit);
  return hn::IfThenElse(op == ScalarOp::max ? hn::Le(x, edge) : hn::Ge(x, edge), edge, x);
}

/// Sums in registers. Its loops are unrolled, or they would not stay there.
template <int rows, int vectors>
class Tile {
 public:
  HWY_INLINE Tile(const PanelProduct& product, int64_t row, int64_t column)
      : product_(product),
        row_(row),
        column_(column),
        last_lanes_(std::min(lanes, product.columns - column - (vectors - 1) * lanes)) {
#pragma GCC unroll 24
    for (V& sum : sums_) sum = hn::Zero(d);
  }

  HWY_INLINE void add_product(int row, int vector, V a, V b) {
    sums_[row * vectors + vector] = hn::MulAdd(a, b, sums_[row * vectors + vector]);
  }

  /// One of a row's vectors. The last may be cut short by the end of the columns.
  HWY_INLINE V load(const float* from, int vector) const {
    return vector + 1 < vectors ? hn::LoadU(d, from) : load_first(from, last_lanes_);
  }

  /// Starts to fetch what `store` will touch.
  HWY_INLINE void prepare() const {
    if (product_.finish == nullptr) return;
    for (const Finish::Rows& addend : product_.finish->addends) fetch<false>(addend);
    fetch<true>(product_.finish->out);
  }

  HWY_INLINE void store() {
    Finish::Rows target = {product_.c, product_.c_pitch};
    bool is_cut_short = false;
    if (product_.accumulate) add(target);
    if (const Finish* finish = product_.finish) {
      for (const Finish::Rows& addend : finish->addends) {
        if (addend.data != nullptr) add(addend);
      }
      if (finish->least) bound<ScalarOp::max>(*finish->least);
      if (finish->greatest) bound<ScalarOp::min>(*finish->greatest);
      if (finish->gate) apply(*finish->gate);
      if (finish->out.data != nullptr) {
        target = finish->out;
        is_cut_short = last_lanes_ < lanes;
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < rows * vectors; ++i) {
      if (i % vectors + 1 == vectors && is_cut_short) {
        store_first(sums_[i], address(target, i), last_lanes_);
      } else {
        hn::StoreU(sums_[i], d, address(target, i));
      }
    }
  }

 private:
  HWY_INLINE float* address(const Finish::Rows& matrix, int i) const {
    return matrix.data + (row_ + i / vectors) * matrix.pitch + column_ + i % vectors * lanes;
  }

  template <bool writes>
  HWY_INLINE void fetch(const Finish::Rows& matrix) const {
    if (matrix.data == nullptr || matrix.pitch == 0) return;
#pragma GCC unroll 24
    for (int i = 0; i < rows * vectors; ++i) {
      if (i % vectors * lanes % line != 0) continue;
      writes ? prefetch_to_write(address(matrix, i)) : __builtin_prefetch(address(matrix, i));
    }
  }

  HWY_INLINE void add(const Finish::Rows& matrix) {
#pragma GCC unroll 24
    for (int i = 0; i < rows * vectors; ++i) {
      sums_[i] = hn::Add(sums_[i], load(address(matrix, i), i % vectors));
    }
  }

  template <ScalarOp op>
  HWY_INLINE void bound(float limit) {
#pragma GCC unroll 24
    for (V& sum : sums_) sum = bounded<op>(sum, limit);
  }

  HWY_INLINE void apply(const Gate gate) {
#pragma GCC unroll 24
    for (V& sum : sums_) {
      const V ramp = hn::MulAdd(sum, hn::Set(d, gate.scale), hn::Set(d, gate.shift));
      const V above = bounded<ScalarOp::max>(ramp, gate.least);
      sum = hn::Mul(sum, bounded<ScalarOp::min>(above, gate.greatest));
    }
  }

  const PanelProduct& product_;
  int64_t row_;
  int64_t column_;
  int64_t last_lanes_;
  V sums_[rows * vectors];
};

/// A tile's share of the next panel. It is fetched bit by bit, since a burst would stall the
/// kernel.
struct Lookahead {
  uintptr_t address;
  uintptr_t step;  ///< From one fetch to the next.
};

constexpr int panel_lines = (panel_vectors * lanes + line - 1) / line;

/// Makes `fetches` for each row of the panel that it reads.
template <int rows, int vectors, int fetches>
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
    bool is_padding = true;
#pragma GCC unroll 6
    for (int r = 0; r < rows; ++r) is_padding = is_padding && starts[r] == a.zeros;
    if (is_padding) {
      b += a.length * b_pitch;
      continue;
    }
#pragma GCC unroll 2
    for (int64_t k = a.skip; k < end; ++k, b += b_pitch) {
#pragma GCC unroll 4
      for (int i = 0; i < fetches; ++i, ahead.address += ahead.step) {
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

template <int fetches, int... shapes>
constexpr auto tile_kernels(std::integer_sequence<int, shapes...> /*unused*/) {
  return std::array{multiply_tile<shapes % kernel_rows + 1, shapes / kernel_rows + 1, fetches>...};
}

void multiply(const PanelProduct& product) {
  constexpr auto shapes = std::make_integer_sequence<int, kernel_rows * panel_vectors>();
  static constexpr auto eager_kernels = tile_kernels<panel_lines>(shapes);
  static constexpr auto sparing_kernels = tile_kernels<1>(shapes);
  const int64_t vectors = (product.columns + lanes - 1) / lanes;
  const int64_t count = product.a.count;
  const int64_t tiles = (count + kernel_rows - 1) / kernel_rows;
  if (tiles == 0) return;
  const bool has_next = product.upcoming != nullptr;
  // Enough tiles cover the next panel with one fetch a row.
  const bool is_eager = has_next && tiles < panel_lines;
  const auto& kernels = is_eager ? eager_kernels : sparing_kernels;
  const int64_t fetches_a_row = is_eager ? panel_lines : 1;
  const int64_t fetches = product.a.segments * product.a.length * fetches_a_row;
  const uintptr_t share = panel_vectors * lanes * sizeof(float) / fetches_a_row;
  Lookahead ahead = {reinterpret_cast<uintptr_t>(has_next ? product.upcoming : product.b),
                     has_next ? (share + tiles - 1) / tiles : 0};
  for (int64_t left = tiles, row = 0; left > 0; --left, ahead.address += fetches * ahead.step) {
    // The tiles share the rows evenly, as very few rows cannot hide the latency.
    const int64_t rows =
        count - row > left * (kernel_rows - 1) ? kernel_rows : (count - row) / left;
    kernels[(vectors - 1) * kernel_rows + rows - 1](product, row, ahead);
    row += rows;
  }
}

void multiply_row(const PanelProduct& product, int64_t panel_pitch) {
  Tile<1, 2 * panel_vectors> tile(product, 0, 0);
  tile.prepare();
  const IndirectRows& a = product.a;
  const float* b = product.b;
  for (int64_t segment = 0; segment < a.segments; ++segment) {
    const float* const row = a.starts[segment] + a.skip;
    if (a.starts[segment] == a.zeros) {
      b += a.length * product.b_pitch;
      continue;
    }
    for (int64_t k = 0; k < a.length; ++k, b += product.b_pitch) {
      const V x = hn::Set(d, row[k]);
#pragma GCC unroll 8
      for (int v = 0; v < 2 * panel_vectors; ++v) {
        const float* const weights =
            b + v / panel_vectors * panel_pitch + v % panel_vectors * lanes;
        tile.add_product(0, v, x, hn::LoadU(d, weights));
      }
    }
  }
  tile.store();
}

/// Takes tiles from `row` on, while they fit before `end`.
template <int rows, int vectors>
void multiply_channels(const PanelProduct& sums, const Sweep& sweep, int64_t row, int64_t end,
                       int64_t channel) {
  const int64_t step = sweep.step;
  for (; row + rows <= end; row += rows) {
    Tile<rows, vectors> tile(sums, sweep.first_row + row, channel);
    tile.prepare();
    for (const Tap& tap : sweep.taps) {
      const float* x = sweep.x + (tap.input + row * step + channel);
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) {
        const V weights = hn::LoadU(d, sweep.weights + tap.weight + channel + v * lanes);
#pragma GCC unroll 6
        for (int r = 0; r < rows; ++r) {
          tile.add_product(r, v, tile.load(x + r * step + v * lanes, v), weights);
        }
      }
    }
    tile.store();
  }
}

template <int... shapes>
constexpr auto channel_kernels(std::integer_sequence<int, shapes...> /*unused*/) {
  return std::array{multiply_channels<shapes % kernel_rows + 1, shapes / kernel_rows + 1>...};
}

void multiply_depthwise(const PanelProduct& sums, const Sweep& sweep) {
  static constexpr auto kernels =
      channel_kernels(std::make_integer_sequence<int, kernel_rows * panel_vectors>());
  const int64_t rest = sweep.rows % kernel_rows;
  const int64_t whole = sweep.rows - rest;
  for (int64_t channel = 0; channel < sums.columns; channel += panel_vectors * lanes) {
    const int64_t vectors =
        std::min<int64_t>(panel_vectors, (sums.columns - channel + lanes - 1) / lanes);
    const auto* by_rows = &kernels[(vectors - 1) * kernel_rows];
    if (whole > 0) by_rows[kernel_rows - 1](sums, sweep, 0, whole, channel);
    if (rest > 0) by_rows[rest - 1](sums, sweep, whole, sweep.rows, channel);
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

void score_keys(const float* query, const IndirectRows& keys, float* scores) {
  for (int64_t key = 0; key < keys.count; ++key) {
    V sums = hn::Zero(d);
    for (int64_t i = 0; i < keys.length; i += lanes) {
      sums = hn::MulAdd(hn::LoadU(d, query + i), hn::LoadU(d, keys.starts[key] + i), sums);
    }
    scores[key] = hn::GetLane(hn::SumOfLanes(d, sums));
  }
}

/// Turns a row's products into scores, and the rest of its last vector into -inf. A NaN may be
/// missed here, but reaches the sum through its own weight.
template <bool is_biased>
HWY_INLINE float greatest_score(const SoftmaxBlock& block, int64_t row) {
  float* const scores = block.scores + row * block.pitch;
  const float* const biases = block.biases + row * block.bias_pitch;
  const V scale = hn::Set(d, block.scale);
  const auto score_at = [&](int64_t i) HWY_ATTR {
    const V product = hn::LoadU(d, scores + i);
    if constexpr (!is_biased) return hn::Mul(product, scale);
    const V bias = hn::LoadU(d, biases + i);
    return hn::IfThenElse(hn::Lt(bias, hn::Set(d, masking_bias)), bias,
                          hn::MulAdd(product, scale, bias));
  };
  const int64_t last = (block.columns - 1) / lanes * lanes;
  V greatest =
      hn::IfThenElse(hn::FirstN(d, block.columns - last), score_at(last), hn::Set(d, -infinity));
  hn::StoreU(greatest, d, scores + last);
  greatest = hn::Max(greatest, hn::Set(d, block.max[row]));
#pragma GCC unroll 2
  for (int64_t i = 0; i < last; i += lanes) {
    const V score = score_at(i);
    hn::StoreU(score, d, scores + i);
    greatest = hn::Max(greatest, score);
  }
  return hn::GetLane(hn::MaxOfLanes(d, greatest));
}

/// Each part goes over all the rows, whose latencies then overlap.
bool soften(const SoftmaxBlock& block) {
  const auto [scores, pitch, rows, columns, max, sum, totals, totals_pitch, total_columns, scale, biases, bias_pitch] = block;
  float shifts[SoftmaxBlock::most_rows];
  float decays[SoftmaxBlock::most_rows] = {};
  for (int64_t row = 0; row < rows; ++row) {
    const float greatest = biases != nullptr ? greatest_score<true>(block, row) : greatest_score<false>(block, row);
    shifts[row] = greatest == -infinity ? 0 : greatest;
    decays[row] = std::exchange(max[row], greatest) - shifts[row];
  }
  for (int64_t row = 0; row < rows; row += lanes) {
    hn::StoreU(exp_or_zero(hn::LoadU(d, decays + row)), d, decays + row);
  }
  bool has_weight = false;
  for (int64_t row = 0; row < rows; ++row) {
    float* const own = scores + row * pitch;
    const V shift = hn::Set(d, shifts[row]);
    V sums = hn::Zero(d);
#pragma GCC unroll 2
    for (int64_t i = 0; i < columns; i += lanes) {
      const V weights = exp_or_zero(hn::Sub(hn::LoadU(d, own + i), shift));
      hn::StoreU(weights, d, own + i);
      sums = hn::Add(sums, weights);
    }
    if (sum[row] != 0) {
      float* const total = totals + row * totals_pitch;
      const V decay = hn::Set(d, decays[row]);
      for (int64_t i = 0; i < total_columns; i += lanes) {
        hn::StoreU(hn::Mul(hn::LoadU(d, total + i), decay), d, total + i);
      }
    }
    const float added = hn::GetLane(hn::SumOfLanes(d, sums));
    sum[row] = sum[row] * decays[row] + added;
    has_weight |= added != 0;
  }
  return has_weight;
}
