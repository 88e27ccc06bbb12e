#include "gemm_shapes.h"

namespace quench::testing {
namespace {

GemmCase linear(int64_t rows, int64_t k_size, int64_t columns, Tail tail, Math math = Math::f16) {
  return matmul_case(math, laid_out({rows, k_size}), laid_out({columns, k_size}), tail);
}

GemmCase conv(const Shape& x, const Dims& w, int64_t stride = 1) {
  return conv_case(Math::f16, x, w, Tail::relu, {.strides = Dims(x.size() - 2, stride)});
}

/// TMA cannot load a caller's buffer, so this times the multistage kernels.
GemmCase gathered(GemmCase gemm) {
  gemm.schedule.buffers[GemmCase::a].kind = Buffer::Kind::input;
  return gemm;
}

}  // namespace

std::vector<NamedGemm> gemm_shapes() {
  using enum Tail;
  return {
      {"estimator/qkv", linear(386, 256, 1536, none)},
      {"estimator/norm-qkv", linear(386, 256, 1536, norm)},
      {"estimator/out", linear(386, 512, 256, residual)},
      {"estimator/up", linear(386, 256, 1024, gelu)},
      {"estimator/down", linear(386, 1024, 256, residual)},
      {"estimator/conv", gathered(conv({2, 193, 256}, {256, 3, 256}))},
      {"estimator/long-qkv", linear(2000, 256, 1536, none)},
      {"estimator/long-norm", linear(2000, 256, 1536, norm)},
      {"estimator/long-up", linear(2000, 256, 1024, gelu)},
      {"estimator/long-down", linear(2000, 1024, 256, residual)},
      {"estimator/long-conv", gathered(conv({2, 1000, 256}, {256, 3, 256}))},
      {"bert/qkv", linear(128, 768, 2304, relu)},
      {"bert/down", linear(128, 3072, 768, residual)},
      {"vit/up", linear(1576, 768, 3072, gelu)},
      {"bert32/qkv", linear(4096, 768, 2304, none)},
      {"bert32/up", linear(4096, 768, 3072, gelu)},
      {"swin/qkv", linear(12800, 384, 1152, none)},
      {"swin/up", linear(12000, 384, 1536, gelu)},
      {"swin/down", linear(12000, 1536, 384, residual)},
      {"vit/down", linear(1576, 3072, 768, residual)},
      {"decoder/step-qkv", linear(2, 768, 2304, none, Math::tf32)},
      {"decoder/step-norm", linear(2, 768, 768, norm, Math::tf32)},
      {"decoder/norm", linear(1024, 768, 768, norm, Math::tf32)},
      {"decoder/step-out", linear(2, 768, 768, residual, Math::tf32)},
      {"decoder/step-down", linear(2, 2048, 768, residual, Math::tf32)},
      {"decoder/up", linear(1024, 768, 4096, none, Math::tf32)},
      {"decoder/out", linear(1024, 768, 768, residual, Math::tf32)},
      {"decoder/down", linear(1024, 2048, 768, residual, Math::tf32)},
      {"resnet/stem", conv({1, 256, 128, 8}, {64, 7, 7, 8}, 2)},
      {"resnet/3x3-64", conv({1, 64, 32, 64}, {64, 3, 3, 64})},
      {"resnet/3x3-256", conv({1, 16, 8, 256}, {256, 3, 3, 256})},
      {"resnet/3x3-512", conv({1, 16, 8, 512}, {512, 3, 3, 512})},
      {"resnet/3x3-7x7", conv({1, 7, 7, 512}, {512, 3, 3, 512})},
      {"resnet/reduce", linear(128, 2048, 512, relu)},
      {"resnet/expand", linear(128, 512, 2048, residual)},
      {"resnet32/stem", conv({32, 256, 128, 8}, {64, 7, 7, 8}, 2)},
      {"resnet32/3x3-64", conv({32, 64, 32, 64}, {64, 3, 3, 64})},
      {"resnet32/3x3-strided", conv({32, 64, 32, 128}, {128, 3, 3, 128}, 2)},
      {"resnet32/3x3-14x14", conv({32, 14, 14, 256}, {256, 3, 3, 256})},
      {"resnet32/3x3-512", conv({32, 16, 8, 512}, {512, 3, 3, 512})},
      {"resnet32/expand-64", linear(65536, 64, 256, residual)},
      {"resnet32/reduce", linear(4096, 2048, 512, relu)},
      {"resnet32/expand", linear(4096, 512, 2048, residual)},
      {"segmentation/stem", conv({1, 480, 640, 8}, {32, 3, 3, 8})},
      {"segmentation/3x3-32", conv({1, 120, 160, 32}, {32, 3, 3, 32})},
      {"segmentation/mlp", linear(48000, 192, 768, gelu)},
      {"segmentation/head", conv({1, 480, 640, 128}, {128, 3, 3, 128})},
      {"stereo/volume", conv({1, 48, 112, 160, 32}, {32, 3, 3, 3, 32})},
      {"stereo/disparity", conv({1, 24, 56, 80, 56}, {56, 17, 1, 1, 56})},
      {"stereo/lookup", linear(17920, 528, 56, relu)},
      {"stereo/gates", conv({1, 112, 160, 168}, {128, 3, 3, 168})},
      {"stereo/context", conv({1, 112, 160, 160}, {168, 3, 3, 160})},
      {"stereo/motion", conv({1, 112, 160, 112}, {48, 3, 3, 112})},
      {"other/float32", linear(1024, 768, 768, relu, Math::f32)},
      {"other/gathered-tf32", gathered(linear(1024, 768, 768, relu, Math::tf32))},
      {"other/transposed", matmul_case(Math::f16, laid_out({16, 20, 1120}, {2, 0, 1}),
                                       laid_out({16, 20, 1120}, {2, 0, 1}))},
      {"other/square", linear(4096, 4096, 4096, none, Math::bf16)},
  };
}

}  // namespace quench::testing
