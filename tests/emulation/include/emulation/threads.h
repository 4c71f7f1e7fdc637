// What a running thread can ask of the scheduler.
#pragma once

#include <cstdint>

#include "emulation/launch.h"

extern emulation::Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

constexpr uint32_t kFullMask = 0xffffffff;

unsigned thread_index();

// `line` tells barriers apart, so that threads which wait at different ones are caught.
void block_barrier(int line);

// Returns once the kernels ahead of this one have completed.
void wait_for_earlier_grids();

// Aborts the grid.
void trap_grid();

// Called once for a warp, with each lane's record, or null for lanes that take no part.
using WarpOperation = void (*)(void* const* records);

// Waits for the lanes in `mask`, then has `operation` run on their records.
void warp_collective(uint32_t mask, WarpOperation operation, void* record);

// The lanes that reach `line` once the rest of the warp can go no further.
uint32_t active_mask(int line);

}  // namespace emulation
