#include "emulation/launch_queue.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "scheduler.h"

namespace emulation {
namespace {

// Above this size of suspended blocks, later kernels start only as earlier ones complete.
constexpr size_t kMaxSuspendedBytes = size_t{512} << 20;

std::string format_launch(const KernelLaunch& launch, size_t shared_bytes) {
  const Dim3 grid = launch.shape.grid, block = launch.shape.block;
  std::string line = std::string("kernel ") + launch.kernel->name;
  for (size_t field : std::initializer_list<size_t>{grid.x, grid.y, grid.z, block.x, block.y,
                                                    block.z, shared_bytes, launch.is_dependent}) {
    line += ' ' + std::to_string(field);
  }
  return line + '\n';
}

void run_chain(std::vector<KernelLaunch>& chain, Order order, std::string& log) {
  std::deque<Grid> started_grids;
  size_t started_count = 0, suspended_bytes = 0;
  for (const KernelLaunch& completing : chain) {
    for (; started_count < chain.size() && suspended_bytes < kMaxSuspendedBytes; ++started_count) {
      KernelLaunch& launch = chain[started_count];
      std::vector<void*> arguments;
      for (std::string& value : launch.argument_values) arguments.push_back(value.data());
      Grid& grid = started_grids.emplace_back(*launch.kernel, launch.shape, arguments, order);
      if (!launch.is_dependent) continue;
      const WriteProtection protection(launch.allocations,
                                       "write to global memory before griddepcontrol.wait");
      grid.run_until_wait();
      suspended_bytes += grid.get_suspended_bytes();
      if (!grid.get_suspended_bytes() && started_count > 0 && started_count + 1 < chain.size()) {
        fail("%s executes no griddepcontrol.wait, so the wait of %s does not cover %s",
             launch.kernel->name, chain[started_count + 1].kernel->name,
             chain[started_count - 1].kernel->name);
      }
    }
    suspended_bytes -= started_grids.front().get_suspended_bytes();
    log += format_launch(completing, started_grids.front().run_to_completion());
    started_grids.pop_front();
  }
}

}  // namespace

KernelLaunch::KernelLaunch(const Kernel& kernel, const LaunchShape& shape, void** arguments,
                           bool is_dependent)
    : kernel(&kernel), shape(shape), is_dependent(is_dependent) {
  for (size_t index = 0; index < kernel.argument_count; ++index) {
    const size_t bytes = kernel.argument_bytes[index];
    argument_values.emplace_back(static_cast<char*>(arguments[index]), bytes);
    if (bytes != sizeof(void*)) continue;
    void* pointer;
    std::memcpy(&pointer, arguments[index], sizeof pointer);
    if (const Allocation* allocation = find_allocation(pointer, 0)) {
      allocations.push_back(*allocation);
    }
  }
}

bool KernelLaunch::has_valid_pointers() const {
  return std::all_of(allocations.begin(), allocations.end(), [](const Allocation& expected) {
    const Allocation* current = find_allocation(expected.data, 0);
    return current && current->id == expected.id;
  });
}

void LaunchQueue::enqueue(KernelLaunch launch) {
  if (!launch.is_dependent) flush();
  chain_.push_back(std::move(launch));
}

void LaunchQueue::flush() {
  try {
    run_chain(chain_, order, log);
  } catch (const Trap&) {
    has_trapped = true;
  }
  chain_.clear();
}

}  // namespace emulation
