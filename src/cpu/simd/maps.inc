// Part of simd.cpp: pointwise operations, reductions and conversions on float32 lanes.

/// Walks an operand vector by vector. A uniform one stays on one vector of copies.
template <typename T>
class Cursor {
 public:
  HWY_INLINE explicit Cursor(const Lanes& operand)
      : at_(static_cast<const T*>(operand.data)), uniform_(operand.uniform) {
    if (uniform_) copies_ = hn::Set(Tag(), *at_);
  }

  /// The compiler makes a loop for each case.
  HWY_INLINE auto next() {
    return uniform_ ? copies_ : hn::LoadU(Tag(), std::exchange(at_, at_ + lanes));
  }

 private:
  using Tag = hn::Rebind<T, D>;

  const T* at_;
  bool uniform_;
  hn::Vec<Tag> copies_ = hn::Zero(Tag());
};

/// The coefficients run from the highest power down.
template <typename... Floats>
HWY_INLINE V polynomial(V x, float leading, Floats... coefficients) {
  V total = hn::Set(d, leading);
  ((total = hn::MulAdd(total, x, hn::Set(d, coefficients))), ...);
  return total;
}

/// Between these, e^x is a normal float32.
constexpr float least_exponent = -87.0F;
constexpr float greatest_exponent = 88.0F;

/// e^x up to the greatest exponent, and 0 below the least. Unlike Highway's it passes NaN on.
HWY_INLINE V exp_or_zero(V x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits, here with the bias.
  const V rounder = hn::Set(d, 12582912.0F + 127.0F);
  const V biased = hn::MulAdd(x, hn::Set(d, 1.44269504F), rounder);
  const V n = hn::Sub(biased, rounder);
  // ln 2 in two parts, the first short enough for an exact product.
  V r = hn::NegMulAdd(n, hn::Set(d, 0.693359375F), x);
  r = hn::NegMulAdd(n, hn::Set(d, -2.12194440e-4F), r);
  const V series =
      polynomial(r, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F);
  const V power = hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(d_int, biased)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(d, least_exponent)), hn::Mul(series, power));
}

/// A rational fit with a relative error below 3e-7. Beyond its range erf rounds to 1.
HWY_INLINE V erf(V x) {
  const V square = hn::Mul(x, x);
  const V above = polynomial(square, 2.04602406e-6F, 2.84844398e-4F, 3.77258193e-3F, 0.0527693965F,
                             0.190594479F, 1.12837911F);
  const V below = polynomial(square, 3.80477832e-5F, 1.16386579e-3F, 0.0149832619F, 0.114183024F,
                             0.502242684F, 1.0F);
  const V fit = hn::Div(hn::Mul(x, above), below);
  const V one = hn::Set(d, 1.0F);
  const auto saturated = hn::Or(hn::Gt(hn::Abs(x), hn::Set(d, 3.925F)), hn::Gt(hn::Abs(fit), one));
  return hn::IfThenElse(saturated, hn::CopySignToAbs(one, x), fit);
}

HWY_INLINE V sigmoid(V x) {
  const V one = hn::Set(d, 1.0F);
  const V small = exp_or_zero(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(d)), small, one), hn::Add(one, small));
}

/// Floats that are 2^20 times as large as a number are spaced as FP8 is around it.
HWY_INLINE V round_e4m3(V x) {
  const V size = hn::Min(hn::Abs(x), hn::Set(d, largest_e4m3));
  const V power = hn::Max(hn::And(size, hn::Set(d, infinity)), hn::Set(d, 0x1p-6F));
  const V rounder = hn::Mul(power, hn::Set(d, 0x1p20F));
  return hn::IfThenElse(hn::IsNaN(x), x,
                        hn::CopySignToAbs(hn::Sub(hn::Add(size, rounder), rounder), x));
}

template <ScalarOp op>
HWY_INLINE V compute(V x) {
  using enum ScalarOp;
  if constexpr (op == neg) return hn::Neg(x);
  if constexpr (op == abs) return hn::Abs(x);
  if constexpr (op == sqrt) return hn::Sqrt(x);
  if constexpr (op == floor) return hn::Floor(x);
  if constexpr (op == ceil) return hn::Ceil(x);
  if constexpr (op == round) return hn::Round(x);
  if constexpr (op == round_e4m3) return HWY_NAMESPACE::round_e4m3(x);
  if constexpr (op == exp) return exp_or_zero(x);
  if constexpr (op == expm1) return hn::Expm1(d, x);
  if constexpr (op == log) return hn::Log(d, x);
  if constexpr (op == log1p) return hn::Log1p(d, x);
  if constexpr (op == sin) return hn::Sin(d, x);
  if constexpr (op == cos) return hn::Cos(d, x);
  if constexpr (op == tanh) return hn::Tanh(d, x);
  if constexpr (op == sigmoid) return HWY_NAMESPACE::sigmoid(x);
  if constexpr (op == erf) return HWY_NAMESPACE::erf(x);
}

/// The lanes for which `compute` is right. NaN is among them only where it comes out as NaN.
template <ScalarOp op>
HWY_INLINE auto in_domain(V x) {
  using enum ScalarOp;
  const auto between = [x](float low, float high) HWY_ATTR {
    return hn::And(hn::Ge(x, hn::Set(d, low)), hn::Le(x, hn::Set(d, high)));
  };
  constexpr float largest = std::numeric_limits<float>::max();
  constexpr float underflow = -104.0F;
  if constexpr (op == exp) {
    return hn::Or(between(least_exponent, greatest_exponent), hn::Lt(x, hn::Set(d, underflow)));
  }
  if constexpr (op == expm1) return between(-largest, greatest_exponent);
  if constexpr (op == log) return between(std::numeric_limits<float>::min(), largest);
  if constexpr (op == log1p) return between(0, 1e30F);
  if constexpr (op == sin || op == cos) return between(-256, 256);
  if constexpr (op == tanh) return between(-infinity, infinity);
}

template <ScalarOp op>
void map_unary(const MapCall& call) {
  Cursor<float> x(call.in[0]);
  auto* out = static_cast<float*>(call.out);
  const int64_t count = call.count;
  for (int64_t i = 0; i < count; i += lanes) hn::StoreU(compute<op>(x.next()), d, out + i);
}

/// Leaves the rare lanes outside the vector code's domain to the C library.
template <ScalarOp op, float (*exact)(float)>
void map_in_domain(const MapCall& call) {
  Cursor<float> cursor(call.in[0]);
  auto* out = static_cast<float*>(call.out);
  const int64_t count = call.count;
  for (int64_t i = 0; i < count; i += lanes) {
    const V x = cursor.next();
    const auto usual = in_domain<op>(x);
    hn::StoreU(compute<op>(x), d, out + i);
    if (HWY_LIKELY(hn::AllTrue(d, usual))) continue;
    float inputs[lanes];
    float flags[lanes];
    hn::StoreU(x, d, inputs);
    hn::StoreU(hn::VecFromMask(d, usual), d, flags);
    for (int64_t lane = 0; lane < std::min(lanes, count - i); ++lane) {
      if (flags[lane] == 0) out[i + lane] = exact(inputs[lane]);
    }
  }
}

template <ScalarOp op>
HWY_INLINE V compute(V a, V b) {
  using enum ScalarOp;
  if constexpr (op == add) return hn::Add(a, b);
  if constexpr (op == sub) return hn::Sub(a, b);
  if constexpr (op == mul) return hn::Mul(a, b);
  if constexpr (op == div) return hn::Div(a, b);
  if constexpr (op == min) return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
  if constexpr (op == max) return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
}

template <ScalarOp op>
void map_binary(const MapCall& call) {
  Cursor<float> a(call.in[0]);
  Cursor<float> b(call.in[1]);
  auto* out = static_cast<float*>(call.out);
  const int64_t count = call.count;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; i += lanes) {
    hn::StoreU(compute<op>(a.next(), b.next()), d, out + i);
  }
}

template <ScalarOp op>
void map_comparison(const MapCall& call) {
  Cursor<float> left(call.in[0]);
  Cursor<float> right(call.in[1]);
  auto* out = static_cast<uint8_t*>(call.out);
  const int64_t count = call.count;
  for (int64_t i = 0; i < count; i += lanes) {
    const V a = left.next();
    const V b = right.next();
    const auto holds = op == ScalarOp::equal  ? hn::Eq(a, b)
                       : op == ScalarOp::less ? hn::Lt(a, b)
                                              : hn::Le(a, b);
    const auto ones = hn::IfThenElseZero(hn::RebindMask(d_int, holds), hn::Set(d_int, 1));
    hn::StoreU(hn::DemoteTo(d_bool, ones), d_bool, out + i);
  }
}

void map_select(const MapCall& call) {
  Cursor<uint8_t> condition(call.in[0]);
  Cursor<float> a(call.in[1]);
  Cursor<float> b(call.in[2]);
  auto* out = static_cast<float*>(call.out);
  const int64_t count = call.count;
  for (int64_t i = 0; i < count; i += lanes) {
    const auto fails = hn::Eq(hn::PromoteTo(d_int, condition.next()), hn::Zero(d_int));
    hn::StoreU(hn::IfThenElse(hn::RebindMask(d, fails), b.next(), a.next()), d, out + i);
  }
}

MapKernel find_map(ScalarOp op) {
  using enum ScalarOp;
  // clang-format off
  switch (op) {
    case neg: return map_unary<neg>;
    case abs: return map_unary<abs>;
    case sqrt: return map_unary<sqrt>;
    case floor: return map_unary<floor>;
    case ceil: return map_unary<ceil>;
    case round: return map_unary<round>;
    case round_e4m3: return map_unary<round_e4m3>;
    case sigmoid: return map_unary<sigmoid>;
    case erf: return map_unary<erf>;
    case exp: return map_in_domain<exp, expf>;
    case expm1: return map_in_domain<expm1, expm1f>;
    case log: return map_in_domain<log, logf>;
    case log1p: return map_in_domain<log1p, log1pf>;
    case sin: return map_in_domain<sin, sinf>;
    case cos: return map_in_domain<cos, cosf>;
    case tanh: return map_in_domain<tanh, tanhf>;
    case add: return map_binary<add>;
    case sub: return map_binary<sub>;
    case mul: return map_binary<mul>;
    case div: return map_binary<div>;
    case min: return map_binary<min>;
    case max: return map_binary<max>;
    case equal: return map_comparison<equal>;
    case less: return map_comparison<less>;
    case less_equal: return map_comparison<less_equal>;
    case select: return map_select;
    default: return nullptr;
  }
  // clang-format on
}

template <ScalarOp op>
HWY_INLINE float fold_lanes(V x) {
  if constexpr (op == ScalarOp::add) return hn::GetLane(hn::SumOfLanes(d, x));
  if (op != ScalarOp::mul && hn::AllFalse(d, hn::IsNaN(x))) {
    return hn::GetLane(op == ScalarOp::min ? hn::MinOfLanes(d, x) : hn::MaxOfLanes(d, x));
  }
  float values[lanes];
  hn::StoreU(x, d, values);
  V total = hn::Set(d, values[0]);
  for (int64_t lane = 1; lane < lanes; ++lane) total = compute<op>(total, hn::Set(d, values[lane]));
  return hn::GetLane(total);
}

/// Combines `count` vectors that lie `pitch` apart, in two chains to hide the latency.
template <ScalarOp op>
HWY_INLINE V fold_chains(V identity, const float* in, int64_t pitch, int64_t count) {
  V even = count % 2 == 0 ? identity : hn::LoadU(d, in);
  V odd = identity;
  for (int64_t i = count % 2; i < count; i += 2) {
    even = compute<op>(even, hn::LoadU(d, in + i * pitch));
    odd = compute<op>(odd, hn::LoadU(d, in + (i + 1) * pitch));
  }
  return compute<op>(even, odd);
}

/// The same for a minimum or a maximum. The processor's own have less latency, and a sum beside
/// them shows whether they may have lost a NaN.
template <ScalarOp op>
HWY_INLINE V fold_extremes(V identity, const float* in, int64_t pitch, int64_t count) {
  constexpr int chains = 4;
  const auto better = [](V a, V b)
                          HWY_ATTR { return op == ScalarOp::min ? hn::Min(a, b) : hn::Max(a, b); };
  V best[chains] = {identity, identity, identity, identity};
  V sums[chains] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
  const auto take = [&](int chain, int64_t i) HWY_ATTR {
    const V x = hn::LoadU(d, in + i * pitch);
    best[chain] = better(best[chain], x);
    sums[chain] = hn::Add(sums[chain], x);
  };
  int64_t i = 0;
  for (; i + chains <= count; i += chains) {
#pragma GCC unroll 4
    for (int chain = 0; chain < chains; ++chain) take(chain, i + chain);
  }
  for (; i < count; ++i) take(0, i);
  const V sum = hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]));
  if (!hn::AllFalse(d, hn::IsNaN(sum))) return fold_chains<op>(identity, in, pitch, count);
  return better(better(best[0], best[1]), better(best[2], best[3]));
}

/// A long run is halved, so that sums are as accurate with narrow vectors as with wide ones.
template <ScalarOp op>
V fold_halves(V identity, const float* in, int64_t pitch, int64_t count) {
  if constexpr (op == ScalarOp::min || op == ScalarOp::max) {
    return fold_extremes<op>(identity, in, pitch, count);
  }
  constexpr int64_t longest = 128;
  if (count <= longest) return fold_chains<op>(identity, in, pitch, count);
  const int64_t half = count / 2;
  return compute<op>(fold_halves<op>(identity, in, pitch, half),
                     fold_halves<op>(identity, in + half * pitch, pitch, count - half));
}

template <ScalarOp op>
void fold(const FoldCall& call) {
  const V identity = hn::Set(d, op == ScalarOp::add   ? 0.0F
                                : op == ScalarOp::mul ? 1.0F
                                : op == ScalarOp::min ? infinity
                                                      : -infinity);
  const auto [outer, length, inner] = std::array{call.outer, call.length, call.inner};
  const auto* in = static_cast<const float*>(call.in);
  auto* out = static_cast<float*>(call.out);
  for (int64_t row = 0; row < outer; ++row, in += length * inner, out += inner) {
    if (inner > 1) {
      for (int64_t i = 0; i < inner; i += lanes) {
        hn::StoreU(fold_halves<op>(identity, in + i, inner, length), d, out + i);
      }
      continue;
    }
    const int64_t rest = length % lanes;
    const V tail = hn::IfThenElse(hn::FirstN(d, rest), hn::LoadU(d, in + length - rest), identity);
    *out = fold_lanes<op>(compute<op>(fold_halves<op>(identity, in, lanes, length / lanes), tail));
  }
}

FoldKernel find_fold(ReduceOp op) {
  if (op == ReduceOp::sum) return fold<ScalarOp::add>;
  if (op == ReduceOp::product) return fold<ScalarOp::mul>;
  return op == ReduceOp::min ? fold<ScalarOp::min> : fold<ScalarOp::max>;
}

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64

constexpr hn::Rebind<hwy::float16_t, D> d_half;
constexpr hn::Rebind<uint16_t, D> d_bits;
constexpr hn::Rebind<uint32_t, D> d_word;

template <DType half>
void widen(const MapCall& call) {
  Cursor<uint16_t> bits(call.in[0]);
  auto* out = static_cast<float*>(call.out);
  const int64_t count = call.count;
  for (int64_t i = 0; i < count; i += lanes) {
    const V x = half == DType::f16
                    ? hn::PromoteTo(d, hn::BitCast(d_half, bits.next()))
                    : hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(d_word, bits.next())));
    hn::StoreU(x, d, out + i);
  }
}

HWY_INLINE auto round_to_bfloat(V x) {
  const auto word = hn::BitCast(d_word, x);
  const auto odd = hn::And(hn::ShiftRight<16>(word), hn::Set(d_word, 1));
  const auto rounded =
      hn::IfThenElse(hn::RebindMask(d_word, hn::IsNaN(x)), hn::Or(word, hn::Set(d_word, 0x400000)),
                     hn::Add(hn::Add(word, odd), hn::Set(d_word, 0x7fff)));
  return hn::DemoteTo(d_bits, hn::BitCast(d_int, hn::ShiftRight<16>(rounded)));
}

template <DType half>
void narrow(const MapCall& call) {
  Cursor<float> x(call.in[0]);
  auto* out = static_cast<uint16_t*>(call.out);
  const int64_t count = call.count;
  for (int64_t i = 0; i < count; i += lanes) {
    const auto bits = half == DType::f16 ? hn::BitCast(d_bits, hn::DemoteTo(d_half, x.next()))
                                         : round_to_bfloat(x.next());
    hn::StoreU(bits, d_bits, out + i);
  }
}

#else  // Highway's portable conversions neither round to even nor know infinity.

template <DType half>
void widen(const MapCall& call) {
  for (int64_t i = 0; i < call.count; ++i) {
    const uint16_t bits = static_cast<const uint16_t*>(call.in[0].data)[call.in[0].uniform ? 0 : i];
    static_cast<float*>(call.out)[i] =
        half == DType::f16 ? half_to_float(bits) : bfloat_to_float(bits);
  }
}

template <DType half>
void narrow(const MapCall& call) {
  for (int64_t i = 0; i < call.count; ++i) {
    const float x = static_cast<const float*>(call.in[0].data)[call.in[0].uniform ? 0 : i];
    static_cast<uint16_t*>(call.out)[i] =
        half == DType::f16 ? float_to_half(x) : float_to_bfloat(x);
  }
}

#endif

template <typename Byte>
void widen_bytes(const MapCall& call) {
  Cursor<Byte> bytes(call.in[0]);
  auto* out = static_cast<float*>(call.out);
  const int64_t count = call.count;
  for (int64_t i = 0; i < count; i += lanes) {
    hn::StoreU(hn::ConvertTo(d, hn::PromoteTo(d_int, bytes.next())), d, out + i);
  }
}

/// As every cast to an integer: it truncates, saturates at 64 bits, and then wraps. Beyond 32 bits
/// a float is a multiple of 256.
void narrow_to_bytes(const MapCall& call) {
  Cursor<float> cursor(call.in[0]);
  auto* out = static_cast<uint8_t*>(call.out);
  const int64_t count = call.count;
  for (int64_t i = 0; i < count; i += lanes) {
    const V x = cursor.next();
    const V beyond = hn::IfThenElseZero(hn::Ge(x, hn::Set(d, 0x1p63F)), hn::Set(d, 255));
    const V small = hn::IfThenElse(hn::Lt(hn::Abs(x), hn::Set(d, 0x1p31F)), x, beyond);
    const auto low_bits = hn::And(hn::ConvertTo(d_int, small), hn::Set(d_int, 255));
    hn::StoreU(hn::DemoteTo(d_bool, low_bits), d_bool, out + i);
  }
}

HWY_INLINE auto code_of(V x, V zero_point, float least, float greatest) {
  const V y = hn::Add(hn::Round(x), zero_point);
  const V clamped = hn::Min(hn::Max(y, hn::Set(d, least)), hn::Set(d, greatest));
  return hn::ConvertTo(d_int, hn::IfThenZeroElse(hn::IsNaN(y), clamped));
}

template <typename Byte>
void quantize(const MapCall& call) {
  using Limits = std::numeric_limits<Byte>;
  constexpr hn::Rebind<Byte, D> d_byte;
  Cursor<float> x(call.in[0]);
  Cursor<float> zero_point(call.in[1]);
  auto* out = static_cast<Byte*>(call.out);
  const int64_t count = call.count;
  for (int64_t i = 0; i < count; i += lanes) {
    const auto code = code_of(x.next(), zero_point.next(), Limits::min(), Limits::max());
    hn::StoreU(hn::DemoteTo(d_byte, code), d_byte, out + i);
  }
}

MapKernel find_quantizer(DType byte) {
  return byte == DType::i8 ? quantize<int8_t> : quantize<uint8_t>;
}

MapKernel find_widening(DType stored) {
  if (is_integer(stored)) return stored == DType::i8 ? widen_bytes<int8_t> : widen_bytes<uint8_t>;
  return stored == DType::f16 ? widen<DType::f16> : widen<DType::bf16>;
}

MapKernel find_narrowing(DType stored) {
  if (is_integer(stored)) return narrow_to_bytes;
  return stored == DType::f16 ? narrow<DType::f16> : narrow<DType::bf16>;
}

/// Three planes to pixels, as an image needs. Returns how many columns it has done.
int64_t interleave_three(const std::byte* from, int64_t from_pitch, std::byte* to,
                         int64_t columns) {
  const auto* planes = reinterpret_cast<const float*>(from);
  int64_t c = 0;
  for (; c + lanes <= columns; c += lanes) {
    hn::StoreInterleaved3(hn::LoadU(d, planes + c), hn::LoadU(d, planes + from_pitch + c),
                          hn::LoadU(d, planes + 2 * from_pitch + c), d,
                          reinterpret_cast<float*>(to) + 3 * c);
  }
  return c;
}

void transpose(const std::byte* from, int64_t from_pitch, std::byte* to, int64_t to_pitch,
               int64_t rows, int64_t columns) {
  constexpr int64_t width = sizeof(float);
  int64_t done_rows = 0;
  int64_t done_columns = 0;
  if (rows == 3 && to_pitch == 3) {
    const int64_t done = interleave_three(from, from_pitch, to, columns);
    from += done * width;
    to += 3 * done * width;
    columns -= done;
  }
#if HWY_TARGET != HWY_SCALAR
  const hn::Full128<uint8_t> d_bytes;
  const hn::Full128<uint32_t> d_single;
  const hn::Full128<uint64_t> d_pair;
  done_rows = rows / 4 * 4;
  done_columns = columns / 4 * 4;
  const auto block = [&](int64_t r, int64_t c) HWY_ATTR {
    const auto load = [&](int64_t i) HWY_ATTR {
      const auto* at = reinterpret_cast<const uint8_t*>(from) + ((r + i) * from_pitch + c) * width;
      return hn::BitCast(d_single, hn::LoadU(d_bytes, at));
    };
    const auto store = [&](int64_t i, auto upper_rows, auto lower_rows) HWY_ATTR {
      const auto a = hn::BitCast(d_pair, upper_rows);
      const auto b = hn::BitCast(d_pair, lower_rows);
      auto* at = reinterpret_cast<uint8_t*>(to) + ((c + i) * to_pitch + r) * width;
      hn::StoreU(hn::BitCast(d_bytes, hn::InterleaveLower(d_pair, a, b)), d_bytes, at);
      hn::StoreU(hn::BitCast(d_bytes, hn::InterleaveUpper(d_pair, a, b)), d_bytes,
                 at + to_pitch * width);
    };
    const auto r0 = load(0), r1 = load(1), r2 = load(2), r3 = load(3);
    store(0, hn::InterleaveLower(d_single, r0, r1), hn::InterleaveLower(d_single, r2, r3));
    store(2, hn::InterleaveUpper(d_single, r0, r1), hn::InterleaveUpper(d_single, r2, r3));
  };
  // Lines that lie far apart evict one another, so each of those is finished before the next.
  if (from_pitch >= to_pitch) {
    for (int64_t r = 0; r < done_rows; r += 4) {
      for (int64_t c = 0; c < done_columns; c += 4) block(r, c);
    }
  } else {
    for (int64_t c = 0; c < done_columns; c += 4) {
      for (int64_t r = 0; r < done_rows; r += 4) block(r, c);
    }
  }
#endif
  for (int64_t r = done_columns == columns ? done_rows : 0; r < rows; ++r) {
    for (int64_t c = r < done_rows ? done_columns : 0; c < columns; ++c) {
      std::memcpy(to + (c * to_pitch + r) * width, from + (r * from_pitch + c) * width, width);
    }
  }
}
