// Instructions that exchange registers among the lanes of a warp.
#pragma once

#include <cstdint>

#include "emulation/float16.h"

namespace emulation {

enum class Shuffle { kIndex, kUp, kDown, kButterfly };
using WordOperation = uint32_t (*)(uint32_t, uint32_t);

uint64_t shuffle(Shuffle mode, uint32_t mask, uint64_t value, unsigned operand, unsigned width);
uint32_t reduce_warp(WordOperation operation, uint32_t mask, uint32_t value);
void synchronize_warp(uint32_t mask);
void load_matrices(unsigned count, bool transpose, uint32_t* const* results, uint64_t row_address);
void mma_m16n8k16(Format format, uint32_t* const* d, const uint32_t* a, const uint32_t* b,
                  const uint32_t* c);
void mma_m16n8k32(bool is_a_signed, bool is_b_signed, uint32_t* const* d, const uint32_t* a,
                  const uint32_t* b, const uint32_t* c);

// Adds a product of wmma fragments, laid out as in mma.h, to `accumulators`.
void accumulate_m16n16k16(float* accumulators, const float* a, const float* b);

}  // namespace emulation
