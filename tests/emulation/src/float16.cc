#include "emulation/float16.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace emulation {
namespace {

constexpr uint16_t kSign = 0x8000;
constexpr uint16_t kCanonicalNan = 0x7fff;

int exponent_bias(Format format) { return (1 << (14 - format)) - 1; }
uint16_t infinity_bits(Format format) { return 0x7fff >> format << format; }
double power_of_two(int exponent) {
  return __builtin_bit_cast(double, uint64_t(exponent + 1023) << 52);
}

float decode_half(uint16_t bits) {
  constexpr Format format = kHalf;
  const unsigned magnitude = bits & ~kSign;
  float value;
  if (magnitude >= infinity_bits(format)) {
    value = magnitude == infinity_bits(format) ? INFINITY : NAN;
  } else {
    // Subnormals share the exponent of the smallest normals, without the leading one.
    const int exponent = std::max(magnitude >> format, 1u);
    const unsigned significand = magnitude - ((exponent - 1) << format);
    value = significand * power_of_two(exponent - exponent_bias(format) - format);
  }
  return std::copysign(value, static_cast<int16_t>(bits));
}

const std::array<float, 65536> kHalfTable = [] {
  std::array<float, 65536> values;
  for (unsigned bits = 0; bits < values.size(); ++bits) values[bits] = decode_half(bits);
  return values;
}();

}  // namespace

const float* const kHalfValues = kHalfTable.data();

uint16_t narrow(Format format, double value) {
  if (std::isnan(value)) return kCanonicalNan;
  const uint16_t sign = std::signbit(value) ? kSign : 0;
  const double magnitude = std::fabs(value);
  const int bias = exponent_bias(format);
  const int exponent =
      std::max(int(__builtin_bit_cast(uint64_t, magnitude) >> 52) - 1023, 1 - bias);
  if (exponent > bias) return sign | infinity_bits(format);
  // A significand that rounds up to a power of two carries into the exponent, or to infinity.
  const int significand = std::lrint(magnitude * power_of_two(format - exponent));
  return sign | (((exponent + bias - 1) << format) + significand);
}

uint16_t fused_multiply_add(Format format, uint16_t a, uint16_t b, uint16_t c) {
  const double product = double(widen(format, a)) * widen(format, b);
  const double addend = widen(format, c);
  double sum = product + addend;
  // The product is exact but the sum may not be. Rounding it to odd keeps a near tie from
  // becoming a true one.
  const double addend_part = sum - product;
  const double error = (product - (sum - addend_part)) + (addend - addend_part);
  if (std::isfinite(sum) && error != 0 && __builtin_bit_cast(uint64_t, sum) % 2 == 0) {
    sum = std::nextafter(sum, error > 0 ? INFINITY : -INFINITY);
  }
  return narrow(format, sum);
}

}  // namespace emulation
