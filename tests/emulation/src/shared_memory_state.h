// How the scheduler resets, saves and restores shared memory.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace emulation {

struct SharedArray {
  int line;
  size_t address, bytes;
};

// The arrays of one kernel. The dynamic array comes first, and others are added at their first use.
using SharedLayout = std::vector<SharedArray>;

struct AsyncCopy {
  size_t group;
  void* destination;
  size_t bytes;
  char data[16];
};

struct AsyncQueue {
  size_t committed_groups;
  std::vector<AsyncCopy> copies;
};

struct SharedMemorySnapshot {
  std::vector<std::string> array_contents;
  std::vector<AsyncQueue> async_queues;
};

// Makes `layout` that of the running kernel. An empty layout first receives the dynamic array.
void activate_shared_layout(SharedLayout& layout, size_t dynamic_bytes);
size_t get_shared_bytes_in_use();

void reset_shared_memory(unsigned thread_count);
SharedMemorySnapshot save_shared_memory(unsigned thread_count);
void restore_shared_memory(SharedMemorySnapshot snapshot);

}  // namespace emulation
