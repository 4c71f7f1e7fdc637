// AddressSanitizer's interface, weakly bound so that one build serves programs with and without it.
#pragma once

#include <sanitizer/asan_interface.h>

#pragma weak __asan_get_shadow_mapping
#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

namespace emulation {

inline bool sanitizer_present() { return __asan_poison_memory_region != nullptr; }

}  // namespace emulation
