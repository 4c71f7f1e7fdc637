// The kernel launch helper that the generated host code calls.
#pragma once

// TVM's source includes this for the device only, but the host sees the kernels' parameters too.
#include <cuda_fp16.h>

#include <tuple>

#include "kernels.h"

namespace omniquant {

// Launches `kernel`, with `arguments` cast to its parameter types.
template <typename... Parameters, typename... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream, Arguments... arguments) {
  constexpr size_t kDefaultSharedBytes = 48 * 1024;
  if (shared_bytes >= kDefaultSharedBytes) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (status != cudaSuccess) return status;
  }
  std::tuple<Parameters...> values{static_cast<Parameters>(arguments)...};
  return std::apply(
      [&](Parameters&... value) {
        void* pointers[] = {&value...};
        return cudaLaunchKernel(kernel, grid, block, pointers, shared_bytes, stream);
      },
      values);
}

}  // namespace omniquant
