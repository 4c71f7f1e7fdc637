#include "emulation/warp.h"

#include <optional>

#include "emulation/shared_memory.h"
#include "emulation/threads.h"

namespace emulation {
namespace {

struct ShuffleRecord {
  uint64_t value;
  unsigned source_lane;
  uint64_t result;
};

struct LoadRecord {
  unsigned count;
  bool transpose;
  uint32_t* const* results;
  uint64_t row_address;
};

struct MmaRecord {
  Format format;
  uint32_t* const* d;
  const uint32_t *a, *b, *c;
};

struct IntegerMmaRecord {
  bool is_a_signed, is_b_signed;
  uint32_t* const* d;
  const uint32_t *a, *b, *c;
};

struct ReductionRecord {
  WordOperation operation;
  uint32_t value;
};

struct WmmaRecord {
  float* accumulators;
  const float *a, *b;
};

template <typename Record>
const Record& lane_record(void* const* records, unsigned lane, const char* instruction) {
  if (!records[lane]) fail("%s needs a whole warp, but lane %u is missing", instruction, lane);
  return *static_cast<Record*>(records[lane]);
}

// A lane whose source lies past its segment keeps its own value.
unsigned source_lane(Shuffle mode, unsigned lane, unsigned operand, unsigned width) {
  const unsigned first = lane / width * width, end = first + width;
  switch (mode) {
    case Shuffle::kIndex: return first + operand % width;
    case Shuffle::kUp: return lane >= first + operand ? lane - operand : lane;
    case Shuffle::kDown: return lane + operand < end ? lane + operand : lane;
    case Shuffle::kButterfly: return (lane ^ operand) < end ? lane ^ operand : lane;
  }
  __builtin_unreachable();
}

void exchange(void* const* records) {
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    auto* record = static_cast<ShuffleRecord*>(records[lane]);
    if (!record) continue;
    const auto* source = static_cast<ShuffleRecord*>(records[record->source_lane]);
    record->result = source ? source->value : ~uint64_t{0};
  }
}

void reduce_values(void* const* records) {
  std::optional<uint32_t> result;
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const auto* record = static_cast<ReductionRecord*>(records[lane]);
    if (record) result = result ? record->operation(*result, record->value) : record->value;
  }
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    if (records[lane]) static_cast<ReductionRecord*>(records[lane])->value = *result;
  }
}

// Lanes 8m to 8m + 7 name the rows of matrix m. Each group of four lanes receives one row, or
// one column when transposing.
void distribute_matrices(void* const* records) {
  const auto record = [&](unsigned lane) {
    return lane_record<LoadRecord>(records, lane, "ldmatrix");
  };
  for (unsigned matrix = 0; matrix < record(0).count; ++matrix) {
    const uint16_t* rows[8];
    for (unsigned row = 0; row < 8; ++row) {
      rows[row] = static_cast<uint16_t*>(shared_pointer(record(8 * matrix + row).row_address, 16));
    }
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      const unsigned group = lane / 4, pair = lane % 4 * 2;
      const auto element = [&](unsigned i) -> uint32_t {
        return record(lane).transpose ? rows[i][group] : rows[group][i];
      };
      *record(lane).results[matrix] = element(pair + 1) << 16 | element(pair);
    }
  }
}

// The fragment maps are those of the PTX manual for mma.m16n8k16 with floating-point types.
void multiply_fragments(void* const* records) {
  double a[16][16], b[16][8], sums[16][8];
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const MmaRecord& record = lane_record<MmaRecord>(records, lane, "mma");
    const unsigned group = lane / 4, pair = lane % 4 * 2;
#pragma GCC unroll 8
    for (unsigned i = 0; i < 8; ++i) {
      const unsigned word = i / 2, half = i % 2, shift = 16 * half;
      const unsigned row = group + word % 2 * 8, k = pair + half;
      a[row][k + word / 2 * 8] = widen(record.format, record.a[word] >> shift);
      if (word >= 2) continue;
      b[k + word * 8][group] = widen(record.format, record.b[word] >> shift);
      sums[row][pair + half] = __builtin_bit_cast(float, record.c[i]);
    }
  }
  // With the columns innermost, the compiler vectorizes the loop and keeps the order of each sum.
  for (unsigned row = 0; row < 16; ++row) {
    for (unsigned k = 0; k < 16; ++k) {
#pragma GCC unroll 8
      for (unsigned column = 0; column < 8; ++column) sums[row][column] += a[row][k] * b[k][column];
    }
  }
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const MmaRecord& record = *static_cast<MmaRecord*>(records[lane]);
    for (unsigned i = 0; i < 4; ++i) {
      const float sum = sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
      *record.d[i] = __builtin_bit_cast(uint32_t, sum);
    }
  }
}

// The fragment maps are those of the PTX manual for mma.m16n8k32 with 8-bit types.
void multiply_integer_fragments(void* const* records) {
  int16_t a[16][32], b[8][32];
  const auto unpack = [](uint32_t word, bool is_signed, int16_t* values) {
    for (unsigned i = 0; i < 4; ++i, word >>= 8) values[i] = is_signed ? int8_t(word) : word & 0xff;
  };
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const auto& record = lane_record<IntegerMmaRecord>(records, lane, "mma");
    const unsigned group = lane / 4, quad = lane % 4 * 4;
    for (unsigned i = 0; i < 4; ++i) {
      unpack(record.a[i], record.is_a_signed, &a[group + i % 2 * 8][quad + i / 2 * 16]);
    }
    for (unsigned i = 0; i < 2; ++i) {
      unpack(record.b[i], record.is_b_signed, &b[group][quad + i * 16]);
    }
  }
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const auto& record = *static_cast<IntegerMmaRecord*>(records[lane]);
    for (unsigned i = 0; i < 4; ++i) {
      const unsigned row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
      int32_t sum = 0;
      for (unsigned k = 0; k < 32; ++k) sum += a[row][k] * b[column][k];
      *record.d[i] = record.c[i] + sum;
    }
  }
}

void multiply_tiles(void* const* records) {
  WmmaRecord lanes[kWarpSize];
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    lanes[lane] = lane_record<WmmaRecord>(records, lane, "wmma");
  }
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    for (unsigned k = 0; k < 16; ++k) {
      const float a = lanes[lane / 2 * 2 + k / 8].a[k % 8];
      for (unsigned i = 0; i < 8; ++i) {
        lanes[lane].accumulators[i] += a * lanes[2 * k + lane % 2].b[i];
      }
    }
  }
}

}  // namespace

uint64_t shuffle(Shuffle mode, uint32_t mask, uint64_t value, unsigned operand, unsigned width) {
  if (width > kWarpSize || __builtin_popcount(width) != 1) fail("a shuffle of width %u", width);
  const unsigned lane = thread_index() % kWarpSize;
  ShuffleRecord record{value, source_lane(mode, lane, operand % kWarpSize, width), 0};
  warp_collective(mask, exchange, &record);
  return record.result;
}

uint32_t reduce_warp(WordOperation operation, uint32_t mask, uint32_t value) {
  ReductionRecord record{operation, value};
  warp_collective(mask, reduce_values, &record);
  return record.value;
}

void synchronize_warp(uint32_t mask) {
  warp_collective(mask, [](void* const*) {}, nullptr);
}

void load_matrices(unsigned count, bool transpose, uint32_t* const* results, uint64_t row_address) {
  LoadRecord record{count, transpose, results, row_address};
  warp_collective(kFullMask, distribute_matrices, &record);
}

void mma_m16n8k16(Format format, uint32_t* const* d, const uint32_t* a, const uint32_t* b,
                  const uint32_t* c) {
  MmaRecord record{format, d, a, b, c};
  warp_collective(kFullMask, multiply_fragments, &record);
}

void mma_m16n8k32(bool is_a_signed, bool is_b_signed, uint32_t* const* d, const uint32_t* a,
                  const uint32_t* b, const uint32_t* c) {
  IntegerMmaRecord record{is_a_signed, is_b_signed, d, a, b, c};
  warp_collective(kFullMask, multiply_integer_fragments, &record);
}

void accumulate_m16n16k16(float* accumulators, const float* a, const float* b) {
  WmmaRecord record{accumulators, a, b};
  warp_collective(kFullMask, multiply_tiles, &record);
}

}  // namespace emulation
