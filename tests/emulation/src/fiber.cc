// swapcontext makes a system call at every switch, so ucontext only enters a new stack, and the
// compiler's own setjmp and longjmp do the switching.
#include "fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>

#include "emulation/launch.h"
#include "sanitizer.h"

namespace emulation {
namespace {

constexpr size_t kStackBytes = 512 * 1024;
constexpr size_t kGuardBytes = 64 * 1024;

void* scheduler_registers[5];
const void* scheduler_stack;
size_t scheduler_stack_bytes;
void (*starting_body)();

// GCC forbids its longjmp in a function that also holds its setjmp.
[[gnu::noinline]] void jump(void** registers) { __builtin_longjmp(registers, 1); }

void finish_switch_to_fiber(void* fake_stack) {
  if (sanitizer_present()) {
    __sanitizer_finish_switch_fiber(fake_stack, &scheduler_stack, &scheduler_stack_bytes);
  }
}

void enter_fiber() {
  finish_switch_to_fiber(nullptr);
  starting_body();
}

char* allocate_stack() {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) fail("no memory for a thread's stack");
  mprotect(memory, kGuardBytes, PROT_NONE);
  return static_cast<char*>(memory) + kGuardBytes;
}

[[gnu::noinline]] void enter_stack(void* stack, void (*body)()) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  starting_body = body;
  makecontext(&context, enter_fiber, 0);
  setcontext(&context);
}

// Returns an address below the whole frame of the caller, aligned to the shadow's granularity.
[[gnu::noipa]] char* get_stack_pointer() {
  return reinterpret_cast<char*>(uintptr_t(__builtin_frame_address(0)) & ~uintptr_t{15});
}

// The shadow is volatile, because the sanitizer rejects a call of memcpy on it.
volatile char* get_shadow(const char* address) {
  size_t scale, offset;
  __asan_get_shadow_mapping(&scale, &offset);
  return reinterpret_cast<char*>((uintptr_t(address) >> scale) + offset);
}

}  // namespace

void Fiber::start(void (*body)()) {
  if (stack_) return;
  stack_ = allocate_stack();
  switch_to_fiber(body);
  initial_state_ = new FiberSnapshot(save());
}

void Fiber::resume() { switch_to_fiber(nullptr); }

void Fiber::switch_to_fiber(void (*body)()) {
  void* fake_stack = nullptr;
  if (sanitizer_present()) __sanitizer_start_switch_fiber(&fake_stack, stack_, kStackBytes);
  if (__builtin_setjmp(scheduler_registers) == 0) {
    body ? enter_stack(stack_, body) : jump(registers_.data());
  }
  if (sanitizer_present()) __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

FiberSnapshot Fiber::save() {
  FiberSnapshot snapshot{registers_, {}, {}};
  char* const end = stack_ + kStackBytes;
  if (sanitizer_present()) {
    volatile char* shadow = get_shadow(stack_pointer_);
    snapshot.sanitizer_shadow.resize(get_shadow(end) - shadow);
    for (char& byte : snapshot.sanitizer_shadow) byte = *shadow++;
    __asan_unpoison_memory_region(stack_pointer_, end - stack_pointer_);
  }
  snapshot.stack.assign(stack_pointer_, end);
  return snapshot;
}

FiberSnapshot Fiber::save_and_rewind() {
  FiberSnapshot snapshot = save();
  restore(*initial_state_);
  return snapshot;
}

void Fiber::restore(const FiberSnapshot& snapshot) {
  registers_ = snapshot.registers;
  stack_pointer_ = stack_ + kStackBytes - snapshot.stack.size();
  snapshot.stack.copy(stack_pointer_, snapshot.stack.size());
  if (sanitizer_present()) {
    volatile char* shadow = get_shadow(stack_pointer_);
    for (char byte : snapshot.sanitizer_shadow) *shadow++ = byte;
  }
}

void Fiber::suspend() {
  void* fake_stack = nullptr;
  if (sanitizer_present()) {
    __sanitizer_start_switch_fiber(&fake_stack, scheduler_stack, scheduler_stack_bytes);
  }
  stack_pointer_ = get_stack_pointer();
  if (__builtin_setjmp(registers_.data()) == 0) jump(scheduler_registers);
  finish_switch_to_fiber(fake_stack);
}

}  // namespace emulation
