// CUDA's names for bf16.
#pragma once

#include "cuda_fp16.h"

using __nv_bfloat16 = emulation::Float16<emulation::kBfloat16>;
using __nv_bfloat162 = emulation::Float16Pair<emulation::kBfloat16>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

inline float __bfloat162float(nv_bfloat16 value) { return value; }
inline nv_bfloat16 __float2bfloat16(float value) { return value; }
inline nv_bfloat16 __float2bfloat16_rn(float value) { return value; }
inline nv_bfloat16 __ushort_as_bfloat16(unsigned short bits) {
  return nv_bfloat16::from_bits(bits);
}
inline unsigned short __bfloat16_as_ushort(nv_bfloat16 value) { return value.bits; }
