// Device allocations, which are host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace emulation {

struct Allocation {
  char* data;
  size_t bytes;
  uint64_t id;  // Unlike an address, it is never reused.
};

// Returns poisoned memory, or null if the host has none.
void* allocate_global(size_t bytes);

// Returns false if `pointer` is not the start of an allocation.
bool free_global(void* pointer);

size_t get_allocated_bytes();

// Returns the allocation that contains `bytes` bytes from `pointer`, or null.
const Allocation* find_allocation(const void* pointer, size_t bytes);

// While it exists, a write to one of `allocations` fails with `message`.
class WriteProtection {
 public:
  WriteProtection(std::vector<Allocation> allocations, const char* message);
  WriteProtection(const WriteProtection&) = delete;
  ~WriteProtection();
};

}  // namespace emulation
