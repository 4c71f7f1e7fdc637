// How a host program launches the kernels of a rewritten source.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

namespace emulation {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMaxThreadsPerBlock = 1024;
constexpr size_t kDefaultSharedBytes = 48 * 1024;

struct Dim3 {
  unsigned x, y, z;
};

constexpr Dim3 kMaxBlock{1024, 1024, 64};
constexpr Dim3 kMaxGrid{2147483647, 65535, 65535};

// Blocks, warps and lanes run in ascending or descending order, each until it must synchronize.
enum class Order { kForward, kReverse };

struct Kernel {
  const char* name;
  unsigned max_threads;
  void (*invoke)(void** arguments);
  size_t argument_count;
  const size_t* argument_bytes;
  void* address;
};

struct LaunchShape {
  Dim3 grid, block;
  size_t dynamic_shared_bytes;
};

const Kernel& find_kernel(const Kernel* table, const char* name);

Order parse_order(const char* name);

// Reports a fault and ends the process: an exception cannot leave a fiber.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

template <auto Function>
struct KernelAdapter;

template <typename... Parameters, void (*Function)(Parameters...)>
struct KernelAdapter<Function> {
  // The trailing zero keeps the array legal for a kernel without parameters.
  static constexpr size_t kBytes[] = {sizeof(Parameters)..., 0};

  template <size_t... Index>
  static void call(void** arguments, std::index_sequence<Index...>) {
    Function(*static_cast<Parameters*>(arguments[Index])...);
  }

  static void invoke(void** arguments) {
    call(arguments, std::index_sequence_for<Parameters...>{});
  }

  static Kernel describe(const char* name, unsigned max_threads = kMaxThreadsPerBlock) {
    return {name, max_threads, invoke, sizeof...(Parameters), kBytes,
            reinterpret_cast<void*>(Function)};
  }
};

}  // namespace emulation

// Every rewritten source defines this table. An entry without a name ends it.
extern "C" const emulation::Kernel emulated_kernels[];
