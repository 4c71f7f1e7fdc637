#include "emulation/global_memory.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "emulation/launch.h"
#include "emulation/shared_memory.h"
#include "sanitizer.h"

namespace emulation {
namespace {

// Never destroyed, because TVM still frees memory while the process exits.
auto& allocations = *new std::map<const char*, Allocation>;
size_t allocated_bytes;
uint64_t allocation_count;

std::vector<Allocation> protected_allocations;
const char* protection_message;
struct sigaction previous_action;

// An allocation shares no page with another, so that it can be protected alone.
size_t round_up_to_pages(size_t bytes) { return (bytes / getpagesize() + 1) * getpagesize(); }

void set_protection(int flags) {
  for (const Allocation& allocation : protected_allocations) {
    if (mprotect(allocation.data, round_up_to_pages(allocation.bytes), flags)) {
      fail("mprotect failed for an allocation of %zu bytes", allocation.bytes);
    }
  }
}

void handle_segmentation_fault(int, siginfo_t* signal, void*) {
  for (const Allocation& allocation : protected_allocations) {
    const size_t offset = static_cast<char*>(signal->si_addr) - allocation.data;
    if (offset < round_up_to_pages(allocation.bytes)) {
      fail("%s, at byte %zu of %zu", protection_message, offset, allocation.bytes);
    }
  }
  // The instruction faults again, into the previous handler.
  sigaction(SIGSEGV, &previous_action, nullptr);
}

}  // namespace

void* allocate_global(size_t bytes) {
  const size_t padded_bytes = round_up_to_pages(bytes);
  char* data = static_cast<char*>(std::aligned_alloc(getpagesize(), padded_bytes));
  if (!data) return nullptr;
  std::memset(data, kPoisonByte, padded_bytes);
  if (sanitizer_present()) __asan_poison_memory_region(data + bytes, padded_bytes - bytes);
  allocations[data] = {data, bytes, allocation_count++};
  allocated_bytes += bytes;
  return data;
}

bool free_global(void* pointer) {
  const auto entry = allocations.find(static_cast<char*>(pointer));
  if (entry == allocations.end()) return false;
  allocated_bytes -= entry->second.bytes;
  allocations.erase(entry);
  std::free(pointer);
  return true;
}

size_t get_allocated_bytes() { return allocated_bytes; }

const Allocation* find_allocation(const void* pointer, size_t bytes) {
  const char* start = static_cast<const char*>(pointer);
  const auto next = allocations.upper_bound(start);
  if (next == allocations.begin()) return nullptr;
  const Allocation& allocation = std::prev(next)->second;
  return start - allocation.data + bytes <= allocation.bytes ? &allocation : nullptr;
}

WriteProtection::WriteProtection(std::vector<Allocation> allocations, const char* message) {
  protected_allocations = std::move(allocations);
  protection_message = message;
  struct sigaction action = {};
  action.sa_sigaction = handle_segmentation_fault;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, &previous_action);
  set_protection(PROT_READ);
}

WriteProtection::~WriteProtection() {
  set_protection(PROT_READ | PROT_WRITE);
  sigaction(SIGSEGV, &previous_action, nullptr);
}

}  // namespace emulation
