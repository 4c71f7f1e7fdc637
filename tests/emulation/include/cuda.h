// What nvcc provides to every device source. TVM's generated code includes this file first.
#pragma once

#include <math.h>

#include "emulation/ptx.h"

#define __CUDA_ARCH__ 800
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
// Other fibers write through the same pointers while this one waits at a barrier.
#define __restrict__

// The alignments are CUDA's, so that the sanitizer traps the accesses that a GPU would.
#define EMULATION_VECTORS(name, T)                                              \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }            \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATION_VECTORS(char, signed char)
EMULATION_VECTORS(uchar, unsigned char)
EMULATION_VECTORS(short, short)
EMULATION_VECTORS(ushort, unsigned short)
EMULATION_VECTORS(int, int)
EMULATION_VECTORS(uint, unsigned)
EMULATION_VECTORS(longlong, long long)
EMULATION_VECTORS(ulonglong, unsigned long long)
EMULATION_VECTORS(float, float)
#undef EMULATION_VECTORS

template <typename A, typename B>
using CommonInteger =
    std::enable_if_t<std::is_integral_v<decltype(A() + B())>, decltype(A() + B())>;
template <typename A, typename B>
CommonInteger<A, B> min(A a, B b) {
  return a < b ? a : b;
}
template <typename A, typename B>
CommonInteger<A, B> max(A a, B b) {
  return a > b ? a : b;
}
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline float rsqrtf(float x) { return 1 / sqrt(double(x)); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline void __threadfence() { emulation::ptx::fence(); }
inline void __trap() { emulation::ptx::trap(); }

inline int __float2int_rn(float value) {
  uint32_t result;
  emulation::ptx::cvt_rni(result, __float_as_uint(value));
  return result;
}

// Macros, because glibc declares these names without exporting them.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf

#define __syncthreads() emulation::block_barrier(__LINE__)
#define __activemask() emulation::active_mask(__LINE__)
inline void __syncwarp(unsigned mask = emulation::kFullMask) { emulation::synchronize_warp(mask); }
inline size_t __cvta_generic_to_shared(const void* p) { return emulation::shared_address(p); }

#define EMULATION_SHUFFLE(name, mode)                                                \
  template <typename T>                                                              \
  T name(unsigned mask, T value, int operand, int width = emulation::kWarpSize) {    \
    uint64_t bits = 0;                                                               \
    static_assert(sizeof value <= sizeof bits);                                      \
    __builtin_memcpy(&bits, &value, sizeof value);                                   \
    bits = emulation::shuffle(emulation::Shuffle::mode, mask, bits, operand, width); \
    __builtin_memcpy(&value, &bits, sizeof value);                                   \
    return value;                                                                    \
  }
EMULATION_SHUFFLE(__shfl_sync, kIndex)
EMULATION_SHUFFLE(__shfl_up_sync, kUp)
EMULATION_SHUFFLE(__shfl_down_sync, kDown)
EMULATION_SHUFFLE(__shfl_xor_sync, kButterfly)
#undef EMULATION_SHUFFLE
