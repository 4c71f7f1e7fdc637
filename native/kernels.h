// The generated linear kernels, which need only the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <vector>

namespace omniquant {

enum class Role { kMatrix, kInput, kOutput, kScratch };

// One argument of a kernel.
struct Array {
  const char* name;
  const char* dtype;
  Role role;
  size_t bytes;
};

// output = residual + activation(norm(x) @ weight.T + bias), with the fusions that `name` lists.
// The weights are laid out as tvm_schedules/layout.py describes.
struct Linear {
  const char* name;
  // The limit on max |actual - expected| / max |expected|. Zero for a model's matrix, which has no
  // stored test case.
  double tolerance;
  // Returns the arrays that `launch` takes for `tokens` tokens, in order.
  std::vector<Array> (*arrays)(long long tokens);
  // Launches the kernel variant for `tokens`. `arrays` are device pointers, aligned to 64 bytes.
  cudaError_t (*launch)(void* const* arrays, long long tokens, cudaStream_t stream);
};

// Returns every kernel in the library.
const std::vector<Linear>& linears();

// Returns the token counts at the boundaries of tiles and kernel variants, in ascending order.
// The stored test cases have the last count.
const std::vector<long long>& edge_token_counts();

}  // namespace omniquant
