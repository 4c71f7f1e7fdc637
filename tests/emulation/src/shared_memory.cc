#include "emulation/shared_memory.h"

#include <cstring>
#include <vector>

#include "emulation/gpu.h"
#include "emulation/threads.h"
#include "sanitizer.h"
#include "shared_memory_state.h"

namespace emulation {
namespace {

// The redzone around every array, wide enough for an index that is off by many rows.
constexpr size_t kRedzoneBytes = 32 * 1024;
constexpr size_t kDynamicAlignment = 1024;
constexpr int kDynamicLine = -1;

alignas(kDynamicAlignment) char arena[2 * 1024 * 1024];
SharedLayout* layout;
AsyncQueue async_queues[kMaxThreadsPerBlock];

void* add_array(int line, size_t bytes, size_t alignment) {
  SharedLayout& arrays = *layout;
  const size_t end = arrays.empty() ? 0 : arrays.back().address + arrays.back().bytes;
  const size_t address = (end + kRedzoneBytes + alignment - 1) / alignment * alignment;
  arrays.push_back({line, address, bytes});
  // TVM opts in to more than the default only when the dynamic array alone reaches it.
  const bool opted_in = arrays.front().bytes >= kDefaultSharedBytes;
  const size_t total = get_shared_bytes_in_use();
  const size_t limit = opted_in ? get_gpu().get_max_shared_bytes_per_block() : kDefaultSharedBytes;
  if (total > limit) fail("%zu bytes of shared memory are over the limit of %zu", total, limit);
  if (address + bytes + kRedzoneBytes > sizeof arena) fail("too many shared arrays to emulate");
  if (sanitizer_present()) __asan_unpoison_memory_region(arena + address, bytes);
  return std::memset(arena + address, kPoisonByte, bytes);
}

}  // namespace

void activate_shared_layout(SharedLayout& arrays, size_t dynamic_bytes) {
  layout = &arrays;
  if (sanitizer_present()) {
    __asan_poison_memory_region(arena, sizeof arena);
    for (const SharedArray& array : arrays) {
      __asan_unpoison_memory_region(arena + array.address, array.bytes);
    }
  }
  if (arrays.empty()) add_array(kDynamicLine, dynamic_bytes, kDynamicAlignment);
}

void reset_shared_memory(unsigned thread_count) {
  for (const SharedArray& array : *layout) {
    std::memset(arena + array.address, kPoisonByte, array.bytes);
  }
  for (unsigned index = 0; index < thread_count; ++index) async_queues[index].copies.clear();
}

SharedMemorySnapshot save_shared_memory(unsigned thread_count) {
  SharedMemorySnapshot snapshot{{}, {async_queues, async_queues + thread_count}};
  for (const SharedArray& array : *layout) {
    snapshot.array_contents.emplace_back(arena + array.address, array.bytes);
  }
  return snapshot;
}

void restore_shared_memory(SharedMemorySnapshot snapshot) {
  reset_shared_memory(0);
  auto array = layout->begin();
  for (const std::string& content : snapshot.array_contents) {
    content.copy(arena + array++->address, content.size());
  }
  std::move(snapshot.async_queues.begin(), snapshot.async_queues.end(), async_queues);
}

size_t get_shared_bytes_in_use() {
  size_t total = 0;
  for (const SharedArray& array : *layout) total += array.bytes;
  return total;
}

void* static_shared(int line, size_t bytes, size_t alignment) {
  for (const SharedArray& array : *layout) {
    if (array.line == line) return arena + array.address;
  }
  return add_array(line, bytes, alignment);
}

void* dynamic_shared() { return arena + layout->front().address; }

uint32_t shared_address(const void* pointer) {
  const uintptr_t address = uintptr_t(pointer) - uintptr_t(arena);
  if (address >= sizeof arena) fail("%p does not point into shared memory", pointer);
  return address;
}

void* shared_pointer(uint64_t address, size_t bytes) {
  if (address % bytes) fail("misaligned %zu-byte access to shared memory", bytes);
  for (const SharedArray& array : *layout) {
    if (address >= array.address && address + bytes <= array.address + array.bytes) {
      return arena + address;
    }
  }
  fail("a %zu-byte access to shared memory is out of bounds", bytes);
}

void start_async_copy(uint64_t address, const void* data, size_t bytes) {
  AsyncQueue& queue = async_queues[thread_index()];
  AsyncCopy copy{queue.committed_groups, shared_pointer(address, bytes), bytes, {}};
  std::memcpy(copy.data, data, bytes);
  std::memset(copy.destination, kPoisonByte, bytes);
  queue.copies.push_back(copy);
}

void commit_async_copies() { ++async_queues[thread_index()].committed_groups; }

void wait_for_async_copies(size_t groups_left_pending) {
  AsyncQueue& queue = async_queues[thread_index()];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end(); ++copy) {
    if (copy->group + groups_left_pending >= queue.committed_groups) break;
    std::memcpy(copy->destination, copy->data, copy->bytes);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace emulation
