// Part of dot_products.cpp: Intel's matrix extensions. A tile has 16 rows of 16 words. Tiles 0 to 3
// hold sums, 4 and 5 terms, and 6 and 7 weights.

namespace amx {

constexpr int64_t side = 16;
constexpr int64_t width = 2 * side;
constexpr int64_t group_bytes = 4 * width;

void begin() {
  struct alignas(64) Configuration {
    std::array<uint8_t, 16> palette = {1};
    std::array<uint16_t, 16> row_bytes = {64, 64, 64, 64, 64, 64, 64, 64};
    std::array<uint8_t, 16> rows = {side, side, side, side, side, side, side, side};
  };
  static constexpr Configuration configuration;
  _tile_loadconfig(&configuration);
}

void end() { _tile_release(); }

/// For 32 rows, or for 16.
template <bool is_tall>
void multiply_tiles(const DotProduct& product, int64_t row, Lookahead ahead) {
  const auto* initial = static_cast<const int32_t*>(product.initial) + row * product.initial_pitch;
  const int64_t initial_bytes = product.initial_pitch * 4;
  _tile_loadd(0, initial, initial_bytes);
  _tile_loadd(1, initial + side, initial_bytes);
  if constexpr (is_tall) {
    _tile_loadd(2, initial + side * product.initial_pitch, initial_bytes);
    _tile_loadd(3, initial + side * product.initial_pitch + side, initial_bytes);
  }
  const int64_t a_pitch = product.a_pitch;
  const std::byte* a = product.a + row * a_pitch;
  const int8_t* b = product.b;
  for (int64_t left = product.groups; left > 0; left -= side, a += 64, b += side * group_bytes) {
    _tile_stream_loadd(4, a, a_pitch);
    _tile_loadd(6, b, group_bytes);
    _tile_dpbusd(0, 4, 6);
    _tile_loadd(7, b + 64, group_bytes);
    _tile_dpbusd(1, 4, 7);
    if constexpr (is_tall) {
      _tile_stream_loadd(5, a + side * a_pitch, a_pitch);
      _tile_dpbusd(2, 5, 6);
      _tile_dpbusd(3, 5, 7);
    }
#pragma GCC unroll 16
    for (int i = 0; i < side; ++i) ahead.fetch();
  }
  int32_t* const sums = static_cast<int32_t*>(product.sums) + row * product.pitch;
  const int64_t sums_bytes = product.pitch * 4;
  _tile_stored(0, sums, sums_bytes);
  _tile_stored(1, sums + side, sums_bytes);
  if constexpr (is_tall) {
    _tile_stored(2, sums + side * product.pitch, sums_bytes);
    _tile_stored(3, sums + side * product.pitch + side, sums_bytes);
  }
}

void multiply(const DotProduct& product) {
  if (product.rows == 0) return;
  // GCC does not know that the tiles' loads touch memory.
  asm volatile("" ::: "memory");
  Lookahead ahead(product, group_bytes, (product.rows + 2 * side - 1) / (2 * side));
  for (int64_t row = 0; row < product.rows; row += 2 * side, ahead.skip(product.groups)) {
    (product.rows - row > side ? multiply_tiles<true> : multiply_tiles<false>)(product, row, ahead);
  }
  asm volatile("" ::: "memory");
  if (!product.as_floats) return;
  const int64_t pitch = product.pitch;
  auto* at = static_cast<float*>(product.sums);
  for (const float* const last = at + product.rows * pitch; at != last; at += pitch) {
    for (float* const half : {at, at + side}) {
      _mm512_storeu_ps(half, _mm512_maskz_cvtepi32_ps(0xffff, _mm512_loadu_si512(half)));
    }
  }
}

constexpr DotKernels kernels = {
    "amx", largest_weight, width, RowFormat::four_u8, avx512_vnni::pack, multiply,
    side,  begin,          end};

}  // namespace amx
