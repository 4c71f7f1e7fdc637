// A block's shared memory, and asynchronous copies into it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulation {

// Fills whatever has no defined value. It reads as NaN in fp16, bf16 and fp32.
constexpr unsigned char kPoisonByte = 0xff;

// The array declared on `line` of the source.
void* static_shared(int line, size_t bytes, size_t alignment);
void* dynamic_shared();

uint32_t shared_address(const void* pointer);

// Fails unless the access is aligned to its size and lies inside one shared array.
void* shared_pointer(uint64_t address, size_t bytes);

// The destination holds poison until the issuing thread waits for the copy's group.
void start_async_copy(uint64_t address, const void* data, size_t bytes);
void commit_async_copies();
void wait_for_async_copies(size_t groups_left_pending);

}  // namespace emulation
