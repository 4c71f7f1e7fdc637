// Runs a grid one block at a time, and a block one warp at a time, from barrier to barrier.
#pragma once

#include <vector>

#include "emulation/launch.h"
#include "shared_memory_state.h"

namespace emulation {

// Thrown by a Grid whose kernel executed trap.
struct Trap {};

struct SuspendedBlock;

class Grid {
 public:
  // As for cuLaunchKernel, `arguments` points to each argument's value.
  Grid(const Kernel& kernel, const LaunchShape& shape, std::vector<void*> arguments, Order order);
  ~Grid();

  // Runs each block until it exits or griddepcontrol.wait blocks it. Other grids may run next.
  void run_until_wait();

  // Runs the rest of each block, and returns the bytes of shared memory of one block.
  size_t run_to_completion();

  // Returns the size of the saved blocks, which is 0 if no thread waits.
  size_t get_suspended_bytes() const { return suspended_bytes_; }

 private:
  void activate();
  void start_blocks();

  const Kernel& kernel_;
  LaunchShape shape_;
  std::vector<void*> arguments_;
  Order order_;
  bool has_started_ = false;
  SharedLayout shared_layout_;
  std::vector<SuspendedBlock> suspended_blocks_;
  size_t suspended_bytes_ = 0;
};

}  // namespace emulation
