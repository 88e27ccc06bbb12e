#include "cuda/codegen/wgmma.h"

#include <fmt/format.h>

namespace quench::cuda {
namespace {

/// Of the accumulators, the left operand and the right one.
std::string operand_types(const Wgmma& wgmma) {
  if (!is_integer(wgmma.math)) return fmt::format("f32.{0}.{0}", mma_type(wgmma.math));
  if (wgmma.math == Math::i8) return "s32.s8.s8";
  return wgmma.weights_on_left ? "s32.s8.u8" : "s32.u8.s8";
}

/// For floats, the operands' signs; and for halves, whether those in shared memory are transposed.
std::string trailing_flags(const Wgmma& wgmma) {
  if (is_integer(wgmma.math)) return "";
  if (wgmma.math == Math::tf32 || wgmma.math == Math::e4m3) return ", 1, 1";
  return fmt::format(", 1, 1{}, {:d}", wgmma.left_in_registers ? "" : ", 0",
                     wgmma.right_transposed);
}

std::string placeholders(int first, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += fmt::format("{}%{}", i == 0 ? "" : ", ", first + i);
  return text;
}

}  // namespace

std::string_view mma_type(Math math) {
  constexpr std::array names = {"float",       "tf32",          "f16", "bf16",
                                "signed char", "unsigned char", "e4m3"};
  return names.at(static_cast<size_t>(math));
}

void add_wgmma(KernelWriter& writer, std::string_view name, const Wgmma& wgmma) {
  const int count = wgmma.width / 2;
  std::vector<std::string> registers;
  for (int i = 0; i < count; ++i) {
    registers.push_back(fmt::format("\"+{}\"(d[{}])", is_integer(wgmma.math) ? 'r' : 'f', i));
  }
  const std::string left =
      wgmma.left_in_registers ? "{" + placeholders(count, 4) + "}" : placeholders(count, 1);
  const std::string text = fmt::format(
      "m64n{}k{}.{} {{{}}}, {}, {}{}", wgmma.width, 32 / byte_size(operand_type(wgmma.math, 0)),
      operand_types(wgmma), placeholders(0, count), left,
      placeholders(count + (wgmma.left_in_registers ? 4 : 1), 2), trailing_flags(wgmma));
  writer.add_member(fmt::format(
      "template <bool accumulates = true> static QUENCH_INLINE void {0}(AccumulatorOf<{1}> "
      "(&d)[{2}], {3}, MatrixDescriptor right) {{ QUENCH_WGMMA{4}({1}, d, left, right, "
      "accumulates, \"{5}\", {6}); }}",
      name, mma_type(wgmma.math), count,
      wgmma.left_in_registers ? "const unsigned (&left)[4]" : "MatrixDescriptor left",
      wgmma.left_in_registers ? "_FROM_REGISTERS" : "", text, fmt::join(registers, ", ")));
}

}  // namespace quench::cuda
