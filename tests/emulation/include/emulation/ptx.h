// The PTX instructions that `asm` statements are rewritten into, with operands in PTX's order.
// Global memory is touched here, in the kernel's own object, where the sanitizer sees it.
#pragma once

#include "emulation/float16.h"
#include "emulation/shared_memory.h"
#include "emulation/threads.h"
#include "emulation/warp.h"

namespace emulation::ptx {

template <typename Register, typename Value>
Register to_register(Value value) {
  static_assert(sizeof(Register) == sizeof(Value), "an asm operand does not fit its constraint");
  return __builtin_bit_cast(Register, value);
}

template <typename Value, typename Register>
void from_register(Value& value, Register bits) {
  static_assert(sizeof(Register) == sizeof(Value), "an asm operand does not fit its constraint");
  value = __builtin_bit_cast(Value, bits);
}

// The truth table is a template argument, so that the loop folds into a few instructions.
template <uint32_t Table>
void lop3(uint32_t& d, uint32_t a, uint32_t b, uint32_t c,
          std::integral_constant<uint32_t, Table>) {
  uint32_t result = 0;
#pragma GCC unroll 8
  for (unsigned row = 0; row < 8; ++row) {
    if (Table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  d = result;
}

inline void prmt(uint32_t& d, uint32_t a, uint32_t b, uint32_t selectors) {
  const uint64_t bytes = uint64_t{b} << 32 | a;
  d = 0;
  for (unsigned position = 0; position < 4; ++position) {
    const unsigned selector = selectors >> 4 * position;
    uint32_t byte = bytes >> 8 * (selector & 7) & 0xff;
    const bool replicate_sign = selector & 8;
    if (replicate_sign) byte = byte & 0x80 ? 0xff : 0;
    d |= byte << 8 * position;
  }
}

template <Format F>
void fma_pair(uint32_t& d, uint32_t a, uint32_t b, uint32_t c) {
  const uint32_t high = fused_multiply_add(F, a >> 16, b >> 16, c >> 16);
  d = high << 16 | fused_multiply_add(F, a, b, c);
}

template <Format F>
void cvt_pair(uint32_t& d, uint32_t high, uint32_t low) {
  const auto convert = [](uint32_t bits) -> uint32_t {
    return narrow(F, __builtin_bit_cast(float, bits));
  };
  d = convert(high) << 16 | convert(low);
}

template <Format F>
void mma(uint32_t* const (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
         const uint32_t (&c)[4]) {
  mma_m16n8k16(F, d, a, b, c);
}

template <typename A, typename B>
void mma_int8(uint32_t* const (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
              const uint32_t (&c)[4]) {
  mma_m16n8k32(std::is_signed_v<A>, std::is_signed_v<B>, d, a, b, c);
}

template <typename A, typename B>
void dp4a(uint32_t& d, uint32_t a, uint32_t b, uint32_t c) {
  for (unsigned shift = 0; shift < 32; shift += 8) c += A(a >> shift) * B(b >> shift);
  d = c;
}

template <typename T>
void mad_wide(uint64_t& d, uint32_t a, uint32_t b, uint64_t c) {
  d = uint64_t(T(a)) * uint64_t(T(b)) + c;
}

// Rounds to nearest even and saturates. NaN becomes 0.
inline void cvt_rni(uint32_t& d, uint32_t bits) {
  const double value = __builtin_bit_cast(float, bits);
  const double clamped = value < INT32_MIN ? INT32_MIN : value > INT32_MAX ? INT32_MAX : value;
  d = value == value ? __builtin_lrint(clamped) : 0;
}

template <bool Transpose, unsigned Count>
void ldmatrix(uint32_t* const (&d)[Count], uint64_t address) {
  load_matrices(Count, Transpose, d, address);
}

enum Space { kGlobal, kShared };

template <Space S, typename T>
T* get_pointer(uint64_t address, size_t bytes) {
  if (S == kShared) return static_cast<T*>(shared_pointer(address, bytes));
  if (address % bytes) {
    fail("misaligned %zu-byte %s of global memory", bytes, std::is_const_v<T> ? "read" : "write");
  }
  return reinterpret_cast<T*>(address);
}

template <Space S, typename T, typename Register, unsigned Count>
void ld(Register* const (&d)[Count], uint64_t address) {
  static_assert(sizeof(Register) >= sizeof(T), "the register is narrower than the loaded type");
  const T* elements = get_pointer<S, const T>(address, sizeof(T) * Count);
  for (unsigned i = 0; i < Count; ++i) *d[i] = elements[i];
}

template <Space S, typename T, typename Register>
void ld(Register& d, uint64_t address) {
  ld<S, T, Register, 1>({&d}, address);
}

template <Space S, typename T, unsigned Count>
void st(uint64_t address, const T (&values)[Count]) {
  T* elements = get_pointer<S, T>(address, sizeof values);
  for (unsigned i = 0; i < Count; ++i) elements[i] = values[i];
}

template <Space S, typename T>
void st(uint64_t address, uint64_t value) {
  *get_pointer<S, T>(address, sizeof(T)) = value;
}

// The operations of atom, red and redux, on the bits of two registers.

template <typename T>
uint32_t add(uint32_t a, uint32_t b) {
  return __builtin_bit_cast(uint32_t, __builtin_bit_cast(T, a) + __builtin_bit_cast(T, b));
}

template <typename T>
uint32_t min(uint32_t a, uint32_t b) {
  return T(a) < T(b) ? a : b;
}

template <typename T>
uint32_t max(uint32_t a, uint32_t b) {
  return T(a) > T(b) ? a : b;
}

inline uint32_t increment(uint32_t value, uint32_t limit) { return value >= limit ? 0 : value + 1; }

template <Space S, WordOperation Operation>
void atom(uint32_t& d, uint64_t address, uint32_t operand) {
  uint32_t& word = *get_pointer<S, uint32_t>(address, sizeof word);
  d = std::exchange(word, Operation(word, operand));
}

template <Space S, WordOperation Operation>
void red(uint64_t address, uint32_t operand) {
  uint32_t previous;
  atom<S, Operation>(previous, address, operand);
}

template <WordOperation Operation>
void redux(uint32_t& d, uint32_t value, uint32_t mask) {
  d = reduce_warp(Operation, mask, value);
}

inline void bar_warp_sync(uint32_t mask) { synchronize_warp(mask); }

// Threads run one at a time, so every write is visible at once, and a missing fence goes unnoticed.
inline void fence() {}

inline void prefetch(uint64_t) {}

inline void trap() { trap_grid(); }

inline void cp_async(uint64_t destination, uint64_t source, uint32_t bytes, uint32_t source_bytes) {
  if (bytes != 4 && bytes != 8 && bytes != 16) fail("cp.async of %u bytes", bytes);
  if (source_bytes > bytes) fail("cp.async reads %u bytes to copy %u", source_bytes, bytes);
  const char* from = get_pointer<kGlobal, const char>(source, bytes);
  char data[16] = {};
  for (unsigned i = 0; i < source_bytes; ++i) data[i] = from[i];
  start_async_copy(destination, data, bytes);
}

inline void cp_async(uint64_t destination, uint64_t source, uint32_t bytes) {
  cp_async(destination, source, bytes, bytes);
}

template <typename... SourceBytes>
void cp_async_cg(uint64_t destination, uint64_t source, uint32_t bytes, SourceBytes... rest) {
  if (bytes != 16) fail("cp.async.cg copies 16 bytes, not %u", bytes);
  cp_async(destination, source, bytes, rest...);
}

inline void cp_async_commit_group() { commit_async_copies(); }

inline void cp_async_wait_group(uint32_t pending) { wait_for_async_copies(pending); }

inline void cp_async_wait_all() {
  commit_async_copies();
  wait_for_async_copies(0);
}

inline void griddepcontrol_wait() { wait_for_earlier_grids(); }

// See launch_queue.h.
inline void griddepcontrol_launch_dependents() {}

}  // namespace emulation::ptx
