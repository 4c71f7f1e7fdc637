// fp16 and bf16 values, with every operation rounded once, to nearest even.
#pragma once

#include <cstdint>
#include <type_traits>

namespace emulation {

// Each format is named by its number of fraction bits.
enum Format { kHalf = 10, kBfloat16 = 7 };

// Every emulated mma and fma widens its operands, so fp16 uses a lookup table.
extern const float* const kHalfValues;

inline float widen(Format format, uint16_t bits) {
  return format == kHalf ? kHalfValues[bits] : __builtin_bit_cast(float, uint32_t{bits} << 16);
}

uint16_t narrow(Format format, double value);
uint16_t fused_multiply_add(Format format, uint16_t a, uint16_t b, uint16_t c);

template <Format F>
struct Float16 {
  uint16_t bits;

  Float16() = default;
  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
  Float16(T value) : bits(narrow(F, static_cast<double>(value))) {}
  template <Format Other>
  explicit Float16(const volatile Float16<Other>& value) : Float16(widen(Other, value.bits)) {}
  // For TVM's reductions in shared memory. As a template it leaves the type trivially copyable.
  template <int = 0>
  void operator=(Float16 value) volatile {
    bits = value.bits;
  }
  operator float() const { return widen(F, bits); }

  static Float16 from_bits(uint16_t bits) {
    Float16 value;
    value.bits = bits;
    return value;
  }

  // A double has over twice the precision, so rounding to it first changes no result.
  friend Float16 operator+(Float16 a, Float16 b) { return double(a) + double(b); }
  friend Float16 operator-(Float16 a, Float16 b) { return double(a) - double(b); }
  friend Float16 operator*(Float16 a, Float16 b) { return double(a) * double(b); }
  friend Float16 operator/(Float16 a, Float16 b) { return double(a) / double(b); }
  friend Float16 operator-(Float16 a) { return -double(a); }
  friend Float16 __hfma(Float16 a, Float16 b, Float16 c) {
    return from_bits(fused_multiply_add(F, a.bits, b.bits, c.bits));
  }
  friend bool __hgt(Float16 a, Float16 b) { return a > b; }
  friend bool __hlt(Float16 a, Float16 b) { return a < b; }
  friend Float16 __habs(Float16 a) { return from_bits(a.bits & 0x7fff); }
  friend Float16 hexp(Float16 a) { return __builtin_exp(a); }
  friend Float16 hexp2(Float16 a) { return __builtin_exp2(a); }
  friend Float16 hlog(Float16 a) { return __builtin_log(a); }
  friend Float16 hsin(Float16 a) { return __builtin_sin(a); }
  friend Float16 hcos(Float16 a) { return __builtin_cos(a); }
  friend Float16 htanh(Float16 a) { return __builtin_tanh(a); }
  friend Float16 hsqrt(Float16 a) { return __builtin_sqrt(a); }
  friend Float16 hrsqrt(Float16 a) { return 1 / __builtin_sqrt(a); }
};

template <Format F>
struct alignas(4) Float16Pair {
  Float16<F> x, y;

  Float16Pair() = default;
  Float16Pair(Float16<F> x, Float16<F> y) : x(x), y(y) {}
};

}  // namespace emulation
