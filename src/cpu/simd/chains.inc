// Part of simd.cpp: runs a chain (see chains.h) on blocks that fill half of the registers. The
// block is large enough to hide the cost of choosing each link's code.

/// Only a block that is one vector wide may be cut short by the end of the columns.
template <int rows, int vectors>
class ChainBlock {
 public:
  HWY_INLINE ChainBlock(const ChainCall& call, int64_t row, int64_t column)
      : call_(call), row_(row), column_(column), count_(std::min(lanes, call.columns - column)) {}

  HWY_INLINE void start(const Link& link) {
    const RowOperand& operand = call_.operands[link.operand];
    if (link.op == Link::Op::load) return combine<Link::Op::load>(operand);
    if (link.op == Link::Op::load_i8) return widen<int8_t>(operand);
    widen<uint8_t>(operand);
  }

  HWY_INLINE void apply(const Link& link) {
    using enum Link::Op;
    const RowOperand* const operands = call_.operands;
    // clang-format off
    switch (link.op) {
      case add: return combine<add>(operands[link.operand]);
      case subtract: return combine<subtract>(operands[link.operand]);
      case subtract_from: return combine<subtract_from>(operands[link.operand]);
      case multiply: return combine<multiply>(operands[link.operand]);
      case divide: return combine<divide>(operands[link.operand]);
      case min: return combine<min>(operands[link.operand]);
      case max: return combine<max>(operands[link.operand]);
      case round: return round_all();
      case quantize: return encode(*row_of<Quantizer>(operands[link.operand], 0));
      default: return choose(operands[link.condition], link.op == keep_if, operands[link.operand]);
    }
    // clang-format on
  }

  HWY_INLINE void store() const {
    if (call_.gives_bytes) return store_bytes();
#pragma GCC unroll 16
    for (int i = 0; i < rows * vectors; ++i) {
      float* const to = reinterpret_cast<float*>(call_.out[row_ + i / vectors]) + column_of(i);
      is_whole() ? hn::StoreU(x_[i], d, to) : store_first(x_[i], to, count_);
    }
  }

 private:
  /// Adding it rounds a small number, and leaves that in the low bits.
  static constexpr float rounder = 0x1.8p23F;

  HWY_INLINE bool is_whole() const { return vectors > 1 || count_ == lanes; }
  HWY_INLINE int64_t column_of(int i) const { return column_ + i % vectors * lanes; }

  template <typename T>
  HWY_INLINE const T* row_of(const RowOperand& operand, int i) const {
    return reinterpret_cast<const T*>(operand.starts[(row_ + i / vectors) & operand.row_mask]);
  }

  HWY_INLINE V floats_of(const RowOperand& operand, int i) const {
    const float* const from = row_of<float>(operand, i) + column_of(i);
    return vectors > 1 ? hn::LoadU(d, from) : load_first(from, count_);
  }

  template <typename Byte>
  HWY_INLINE auto bytes_of(const RowOperand& operand, int i) const {
    const Byte* from = row_of<Byte>(operand, i) + column_of(i);
    Byte part[lanes] = {};
    if (!is_whole()) from = std::copy_n(from, count_, part) - count_;
    return hn::PromoteTo(d_int, hn::LoadU(hn::Rebind<Byte, D>(), from));
  }

  template <Link::Op op>
  static HWY_INLINE V compute_link(const V& x, V operand) {
    using enum Link::Op;
    if constexpr (op == load) return operand;
    if constexpr (op == add) return hn::Add(x, operand);
    if constexpr (op == subtract) return hn::Sub(x, operand);
    if constexpr (op == subtract_from) return hn::Sub(operand, x);
    if constexpr (op == multiply) return hn::Mul(x, operand);
    if constexpr (op == divide) return hn::Div(x, operand);
    if constexpr (op == min) return compute<ScalarOp::min>(x, operand);
    if constexpr (op == max) return compute<ScalarOp::max>(x, operand);
  }

  template <Link::Op op>
  HWY_INLINE void combine(const RowOperand& operand) {
    if (operand.is_uniform) {
#pragma GCC unroll 16
      for (int i = 0; i < rows * vectors; ++i) {
        x_[i] = compute_link<op>(x_[i], hn::Set(d, *row_of<float>(operand, i)));
      }
    } else {
#pragma GCC unroll 16
      for (int i = 0; i < rows * vectors; ++i) {
        x_[i] = compute_link<op>(x_[i], floats_of(operand, i));
      }
    }
  }

  template <typename Byte>
  HWY_INLINE void widen(const RowOperand& operand) {
#pragma GCC unroll 16
    for (int i = 0; i < rows * vectors; ++i) x_[i] = hn::ConvertTo(d, bytes_of<Byte>(operand, i));
  }

  HWY_INLINE void round_all() {
#pragma GCC unroll 16
    for (V& x : x_) x = hn::Round(x);
  }

  HWY_INLINE void choose(const RowOperand& condition, bool keeps_where_true,
                         const RowOperand& other) {
    if (condition.is_uniform) {
#pragma GCC unroll 4
      for (int first = 0; first < rows * vectors; first += vectors) {
        if ((*row_of<uint8_t>(condition, first) != 0) == keeps_where_true) continue;
#pragma GCC unroll 16
        for (int i = first; i < first + vectors; ++i) x_[i] = any_floats_of(other, i);
      }
      return;
    }
    const auto kept = hn::Set(d_int, keeps_where_true ? 1 : 0);
#pragma GCC unroll 16
    for (int i = 0; i < rows * vectors; ++i) {
      const auto flags = hn::Min(bytes_of<uint8_t>(condition, i), hn::Set(d_int, 1));
      x_[i] =
          hn::IfThenElse(hn::RebindMask(d, hn::Eq(flags, kept)), x_[i], any_floats_of(other, i));
    }
  }

  HWY_INLINE V any_floats_of(const RowOperand& operand, int i) const {
    return operand.is_uniform ? hn::Set(d, *row_of<float>(operand, i)) : floats_of(operand, i);
  }

  HWY_INLINE void encode(const Quantizer& quantizer) {
    const V divisor = hn::Set(d, quantizer.divisor);
    if (!quantizer.is_usual) {
#pragma GCC unroll 16
      for (V& x : x_) {
        x = hn::ConvertTo(d, code_of(hn::Div(x, divisor), hn::Set(d, quantizer.zero_point),
                                     quantizer.least, quantizer.greatest));
      }
      return;
    }
    // The clamp comes first, with limits that have those very codes.
    const auto decoded = [&](float code) HWY_ATTR {
      return hn::Set(d, (code - quantizer.zero_point) * quantizer.divisor);
    };
    const V low = decoded(quantizer.least), high = decoded(quantizer.greatest);
    // With AVX, the maximum of NaN and `low` is `low`.
    constexpr bool is_avx = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3;
    if (!is_avx || quantizer.least != 0) {
      const V zero = decoded(0);
#pragma GCC unroll 16
      for (V& x : x_) x = hn::IfThenElse(hn::IsNaN(x), zero, x);
    }
#pragma GCC unroll 16
    for (V& x : x_) x = hn::Min(hn::Max(x, low), high);
    const V reciprocal = hn::Set(d, quantizer.reciprocal);
    const V unbias = hn::Set(d, rounder - quantizer.zero_point);
#pragma GCC unroll 16
    for (V& x : x_) {
      x = hn::Sub(hn::Add(quotient(x, divisor, reciprocal), hn::Set(d, rounder)), unbias);
    }
  }

  /// One correction with the exact remainder gives the bits of a division (Markstein), unless
  /// something overflows or underflows.
  static HWY_INLINE V quotient(V x, V divisor, [[maybe_unused]] V reciprocal) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64
    const V estimate = hn::Mul(x, reciprocal);
    return hn::MulAdd(hn::NegMulAdd(estimate, divisor, x), reciprocal, estimate);
#else
    return hn::Div(x, divisor);
#endif
  }

  HWY_INLINE void store_bytes() const {
    const hn::RebindToUnsigned<D> d_unsigned;
#pragma GCC unroll 16
    for (int i = 0; i < rows * vectors; ++i) {
      auto* const to = reinterpret_cast<uint8_t*>(call_.out[row_ + i / vectors]) + column_of(i);
      const auto words = hn::BitCast(d_unsigned, hn::Add(x_[i], hn::Set(d, rounder)));
      uint8_t part[lanes];
      hn::StoreU(hn::TruncateTo(d_bool, words), d_bool, is_whole() ? to : part);
      if (!is_whole()) std::copy_n(part, count_, to);
    }
  }

  const ChainCall& call_;
  int64_t row_;
  int64_t column_;
  int64_t count_;
  V x_[rows * vectors];
};

/// Takes blocks from `first_column` on while they fit, and returns the column that is next.
template <int rows, int vectors>
HWY_NOINLINE int64_t run_chain_blocks(const ChainCall call, int64_t first_row, int64_t end_row,
                                      int64_t first_column) {
  constexpr int64_t width = vectors * lanes;
  const int64_t end =
      vectors == 1 ? call.columns : first_column + (call.columns - first_column) / width * width;
  for (int64_t row = first_row; row < end_row; row += rows) {
    for (int64_t column = first_column; column < end; column += width) {
      ChainBlock<rows, vectors> block(call, row, column);
      block.start(call.links.front());
      for (const Link& link : call.links.subspan(1)) block.apply(link);
      block.store();
    }
  }
  return end;
}

void run_chain(const ChainCall& call) {
  constexpr int rows = 4;
  const int64_t whole = call.rows / rows * rows;
  if (whole > 0) {
    const int64_t column = run_chain_blocks<rows, panel_vectors>(call, 0, whole, 0);
    if (column < call.columns) run_chain_blocks<rows, 1>(call, 0, whole, column);
  }
  if (whole < call.rows) {
    int64_t column = run_chain_blocks<1, rows * panel_vectors>(call, whole, call.rows, 0);
    column = run_chain_blocks<1, panel_vectors>(call, whole, call.rows, column);
    if (column < call.columns) run_chain_blocks<1, 1>(call, whole, call.rows, column);
  }
}
