// Runs kernels in stream order, with the worst overlap that programmatic dependent launch allows.
//
// A chain is one kernel and the dependent launches that follow it. First every dependent kernel
// runs up to its griddepcontrol.wait, with global memory read-only. Then each kernel completes, in
// order. griddepcontrol.launch_dependents is ignored: every kernel is taken to signal at its start.
//
//   launched   A    B (dependent)    C (dependent)    D
//   runs       B to its wait, C to its wait, A, the rest of B, the rest of C, D
#pragma once

#include <string>
#include <vector>

#include "emulation/global_memory.h"
#include "emulation/launch.h"

namespace emulation {

struct KernelLaunch {
  // Copies the values that `arguments` points to, as cuLaunchKernel does.
  KernelLaunch(const Kernel& kernel, const LaunchShape& shape, void** arguments, bool is_dependent);

  // Returns false if an allocation that an argument pointed into has been freed.
  bool has_valid_pointers() const;

  const Kernel* kernel;
  LaunchShape shape;
  bool is_dependent;
  std::vector<std::string> argument_values;
  std::vector<Allocation> allocations;
};

class LaunchQueue {
 public:
  // Runs the queued chain first, unless `launch` extends it.
  void enqueue(KernelLaunch launch);

  // Runs the queued chain.
  void flush();

  Order order = Order::kForward;
  // Has a line for each completed kernel: "kernel NAME GRID BLOCK SHARED_BYTES IS_DEPENDENT".
  std::string log;
  // Set when a kernel executes trap, which discards the rest of its chain.
  bool has_trapped = false;

 private:
  std::vector<KernelLaunch> chain_;
};

}  // namespace emulation
