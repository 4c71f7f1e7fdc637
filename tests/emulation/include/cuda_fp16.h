// CUDA's names for fp16.
#pragma once

#include "emulation/float16.h"

using __half = emulation::Float16<emulation::kHalf>;
using __half2 = emulation::Float16Pair<emulation::kHalf>;
using half = __half;
using half2 = __half2;

inline float __half2float(half value) { return value; }
inline half __float2half(float value) { return value; }
inline half __float2half_rn(float value) { return value; }
inline half __ushort_as_half(unsigned short bits) { return half::from_bits(bits); }
inline unsigned short __half_as_ushort(half value) { return value.bits; }
inline half2 make_half2(half x, half y) { return {x, y}; }
