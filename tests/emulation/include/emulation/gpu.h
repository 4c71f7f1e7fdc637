// The model of GPU that is emulated.
#pragma once

#include <cstddef>

namespace emulation {

struct Gpu {
  int sm_version, sm_count;
  size_t shared_bytes_per_sm;

  // CUDA reserves 1 KiB of shared memory for each block.
  size_t get_max_shared_bytes_per_block() const { return shared_bytes_per_sm - 1024; }
  bool has_dependent_launch() const { return sm_version >= 90; }
};

// Parses the environment variable EMULATION_GPU: "sm_VERSION[:SM_COUNT[:SHARED_KIB_PER_SM]]". The
// default is sm_86, which has the least shared memory of the supported GPUs.
Gpu get_gpu();

}  // namespace emulation
