#include "emulation/gpu.h"

#include <cstdio>
#include <cstdlib>

#include "emulation/launch.h"

namespace emulation {

Gpu get_gpu() {
  // An A100, an RTX 3090, an RTX 4090, an H100, a B200 and an RTX 5090.
  constexpr Gpu kDefaults[] = {{80, 108, 164 << 10}, {86, 82, 100 << 10},   {89, 128, 100 << 10},
                               {90, 132, 228 << 10}, {100, 148, 228 << 10}, {120, 170, 100 << 10}};
  const char* text = std::getenv("EMULATION_GPU") ?: "sm_86";
  int version = 0, sm_count = 0, shared_kib = 0;
  std::sscanf(text, "sm_%d:%d:%d", &version, &sm_count, &shared_kib);
  for (const Gpu& gpu : kDefaults) {
    if (gpu.sm_version != version) continue;
    return {version, sm_count ?: gpu.sm_count, size_t(shared_kib) << 10 ?: gpu.shared_bytes_per_sm};
  }
  fail("EMULATION_GPU is %s; expected sm_80, sm_86, sm_89, sm_90, sm_100 or sm_120", text);
}

}  // namespace emulation
