// Part of simd.cpp: Winograd's transforms of a window of three, on vectors of channels.
// winograd.cpp has the matching transform of the weights.

/// Along an axis, `size` outputs come from this many inputs, and take as many products.
template <int size>
constexpr int points_of = size == 1 ? 1 : size + 2;

template <int size>
HWY_INLINE void to_points(const V* x, V* points) {
  if constexpr (size == 1) {
    points[0] = x[0];
  } else if constexpr (size == 2) {
    points[0] = hn::Sub(x[2], x[0]);
    points[1] = hn::Add(x[2], x[1]);
    points[2] = hn::Sub(x[2], x[1]);
    points[3] = hn::Sub(x[3], x[1]);
  } else {
    constexpr auto a = winograd_roots[0], b = winograd_roots[1];
    const V product = hn::Set(d, a * a * b * b);
    const V sum = hn::Set(d, a * a + b * b);
    points[0] = hn::MulAdd(product, x[0], hn::NegMulAdd(sum, x[2], x[4]));
    points[5] = hn::MulAdd(product, x[1], hn::NegMulAdd(sum, x[3], x[5]));
    for (int i = 0; i < 2; ++i) {
      const V root = hn::Set(d, i == 0 ? a : b);
      const V other_square = hn::Set(d, i == 0 ? b * b : a * a);
      const V even = hn::NegMulAdd(other_square, x[2], x[4]);
      const V odd = hn::NegMulAdd(other_square, x[1], x[3]);
      points[2 * i + 1] = hn::MulAdd(root, odd, even);
      points[2 * i + 2] = hn::NegMulAdd(root, odd, even);
    }
  }
}

template <int size>
HWY_INLINE void from_points(const V* points, V* y) {
  if constexpr (size == 1) {
    y[0] = points[0];
  } else if constexpr (size == 2) {
    y[0] = hn::Add(points[0], hn::Add(points[1], points[2]));
    y[1] = hn::Add(points[3], hn::Sub(points[1], points[2]));
  } else {
    constexpr auto a = winograd_roots[0], b = winograd_roots[1];
    const V even_a = hn::Add(points[1], points[2]), odd_a = hn::Sub(points[1], points[2]);
    const V even_b = hn::Add(points[3], points[4]), odd_b = hn::Sub(points[3], points[4]);
    y[0] = hn::Add(points[0], hn::Add(even_a, even_b));
    y[1] = hn::MulAdd(hn::Set(d, a), odd_a, hn::Mul(hn::Set(d, b), odd_b));
    y[2] = hn::MulAdd(hn::Set(d, a * a), even_a, hn::Mul(hn::Set(d, b * b), even_b));
    y[3] = hn::MulAdd(hn::Set(d, a * a * a), odd_a,
                      hn::MulAdd(hn::Set(d, b * b * b), odd_b, points[5]));
  }
}

template <int height, int width>
PatchMagnitudes patch_to_points(const float* const* pixels, int64_t channels, float* points, int64_t pitch) {
  constexpr int rows = points_of<height>, columns = points_of<width>;
  // As integers, the bits of magnitudes are in order, with NaN last.
  using Bits = decltype(hn::Zero(d_int));
  Bits largest = hn::Zero(d_int);
  Bits central[4] = {largest, largest, largest, largest};
  const auto note = [&](V x, int i, int j) HWY_ATTR {
    const unsigned row = i - height / 2, column = j - width / 2;
    Bits& most = row < 2 && column < 2 ? central[2 * row + column] : largest;
    most = hn::Max(most, hn::BitCast(d_int, hn::Abs(x)));
  };
  for (int64_t next = 0; next < channels; next += lanes) {
    // The last vector overlaps the one before, so as not to read past the channels.
    const int64_t channel = std::min(next, channels - lanes);
    V halfway[columns][rows];
#pragma GCC unroll 6
    for (int j = 0; j < columns; ++j) {
      V x[rows];
#pragma GCC unroll 6
      for (int i = 0; i < rows; ++i) {
        x[i] = hn::LoadU(d, pixels[i * columns + j] + channel);
        note(x[i], i, j);
      }
      to_points<height>(x, halfway[j]);
    }
    float* at = points + channel;
    for (int i = 0; i < rows; ++i) {
      V x[columns], row[columns];
      for (int j = 0; j < columns; ++j) x[j] = halfway[j][i];
      to_points<width>(x, row);
      for (int j = 0; j < columns; ++j, at += pitch) hn::StoreU(row[j], d, at);
    }
  }
  int32_t most = hn::GetLane(hn::MaxOfLanes(d_int, largest));
  int32_t least = std::numeric_limits<int32_t>::max();
  for (int i = 0; i < (height == 1 ? 2 : 4); ++i) {
    const int32_t pixel = hn::GetLane(hn::MaxOfLanes(d_int, central[i]));
    most = std::max(most, pixel);
    least = std::min(least, pixel);
  }
  return {std::bit_cast<float>(most), std::bit_cast<float>(least)};
}

template <int height, int width>
void points_to_tile(const float* points, int64_t pitch, int64_t channels, float* tile,
                    int64_t row_pitch, int64_t pixel_pitch) {
  constexpr int rows = points_of<height>, columns = points_of<width>;
  for (int64_t channel = 0; channel < channels; channel += lanes) {
    V halfway[rows][width];
    const float* at = points + channel;
    for (int i = 0; i < rows; ++i) {
      V row[columns];
      for (int j = 0; j < columns; ++j, at += pitch) row[j] = hn::LoadU(d, at);
      from_points<width>(row, halfway[i]);
    }
    for (int j = 0; j < width; ++j) {
      V column[rows], y[height];
      for (int i = 0; i < rows; ++i) column[i] = halfway[i][j];
      from_points<height>(column, y);
      for (int i = 0; i < height; ++i) {
        hn::StoreU(y[i], d, tile + i * row_pitch + j * pixel_pitch + channel);
      }
    }
  }
}

template <int height, int width>
constexpr WinogradForm winograd_form = {height, width, patch_to_points<height, width>,
                                        points_to_tile<height, width>};
