// The kernels that the tuner measures with. See cuda/run/instruments.h.
#pragma once

// As quench::DType, and so as in ONNX.
enum Type {
  type_f32 = 1,
  type_bool = 9,
  type_f16 = 10,
  type_f64 = 11,
  type_bf16 = 16,
  type_e4m3 = 17
};

struct Elements {
  unsigned char* data;
  long long count;
  int type;
  int bytes;

  bool are_floats() const {
    return type == type_f32 || type == type_f16 || type == type_f64 || type == type_bf16 ||
           type == type_e4m3;
  }

  unsigned long long bits(long long i) const {
    if (bytes == 1) return data[i];
    if (bytes == 2) return reinterpret_cast<unsigned short*>(data)[i];
    if (bytes == 4) return reinterpret_cast<unsigned*>(data)[i];
    return reinterpret_cast<unsigned long long*>(data)[i];
  }

  void set_bits(long long i, unsigned long long value) const {
    if (bytes == 1) data[i] = value;
    if (bytes == 2) reinterpret_cast<unsigned short*>(data)[i] = value;
    if (bytes == 4) reinterpret_cast<unsigned*>(data)[i] = value;
    if (bytes == 8) reinterpret_cast<unsigned long long*>(data)[i] = value;
  }

  float decode(unsigned long long value) const {
    if (type == type_f32) return __uint_as_float(value);
    if (type == type_f64) return __longlong_as_double(value);
    if (type == type_bf16) return __uint_as_float(value << 16);
    // But for NaN, FP8 has the bits of a float that is 2^120 times smaller.
    if (type == type_e4m3)
      return __uint_as_float((value & 0x80) << 24 | (value & 0x7f) << 20) * 0x1p120f;
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(static_cast<unsigned short>(value)));
    return result;
  }

  unsigned long long encode(float value) const {
    if (type == type_f32) return __float_as_uint(value);
    if (type == type_f64) return __double_as_longlong(value);
    if (type == type_bf16) return (__float_as_uint(value) + 0x8000) >> 16;
    if (type == type_e4m3)
      return (value < 0) << 7 | __float_as_uint(fabsf(value) * 0x1p-120f) >> 20;
    unsigned short result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
    return result;
  }
};

inline long long first_element() { return blockIdx.x * 1LL * blockDim.x + threadIdx.x; }
inline long long element_step() { return gridDim.x * 1LL * blockDim.x; }

// It releases the next kernel at once, so that it hardly disturbs a chain of early launches.
extern "C" __global__ void stamp(long long* nanoseconds) {
#ifdef QUENCH_EARLY_LAUNCH
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  *nanoseconds = now;
}

extern "C" __global__ void fill(Elements elements, unsigned seed) {
  for (long long i = first_element(); i < elements.count; i += element_step()) {
    unsigned long long mixed = (i + 1) * 0x9e3779b97f4a7c15ULL + seed * 0x632be59bd9b4e019ULL;
    mixed = (mixed ^ (mixed >> 31)) * 0xbf58476d1ce4e5b9ULL;
    const int random = mixed >> 32;
    if (elements.are_floats()) {
      elements.set_bits(i, elements.encode(random * 0x1p-31f));
    } else {
      elements.set_bits(i, (random >> 8) & (elements.type == type_bool ? 1 : 127));
    }
  }
}

// Reads, rather than writes, so that it leaves no dirty lines for the next kernel to write back.
extern "C" __global__ void evict(const uint4* data, long long count) {
  for (long long i = first_element(); i < count; i += element_step()) {
    uint4 unused;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(unused.x), "=r"(unused.y), "=r"(unused.z), "=r"(unused.w)
                 : "l"(data + i));
  }
}

// From 0 to 1. Relative, so that scale does not matter, and bounded, so that a few elements on
// either side of a threshold or a pole do not.
inline float difference(float a, float b) {
  if (a == b || (a != a && b != b)) return 0;
  return fminf(fabsf(a - b) / (fabsf(a) + fabsf(b) + 1e-4f), 1);
}

inline void accumulate(float* total, float value) {
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  if (threadIdx.x % 32 == 0 && value != 0) atomicAdd(total, value);
}

// An element that was never written has all its bits set. `totals` is a Comparison.
extern "C" __global__ void compare(Elements actual, Elements expected, float* totals) {
  const unsigned long long unwritten = ~0ULL >> (64 - 8 * actual.bytes);
  float written = 0;
  float differences = 0;
  float one_sided = 0;
  for (long long i = first_element(); i < actual.count; i += element_step()) {
    const unsigned long long a = actual.bits(i);
    const unsigned long long b = expected.bits(i);
    if (a == unwritten && b == unwritten) continue;
    written += 1;
    if (!actual.are_floats()) {
      differences += a != b;
    } else if (a == unwritten || b == unwritten) {
      one_sided += 1;
    } else {
      differences += difference(actual.decode(a), actual.decode(b));
    }
  }
  accumulate(totals, written);
  accumulate(totals + 1, differences);
  accumulate(totals + 2, one_sided);
}
