// A call stack that can be suspended and resumed, and saved while other work uses its memory.
#pragma once

#include <array>
#include <cstddef>
#include <string>

namespace emulation {

struct FiberSnapshot {
  std::array<void*, 5> registers;
  std::string stack, sanitizer_shadow;
};

class Fiber {
 public:
  // Unless the fiber has started, runs `body` to its first suspension. `body` must never return.
  void start(void (*body)());

  // Runs until the fiber suspends.
  void resume();

  // Goes back to the caller of resume().
  void suspend();

  // Returns the state of the suspended fiber, and rewinds the fiber to its first suspension.
  FiberSnapshot save_and_rewind();

  // Gives the fiber a state that it had before. It must be outside any instrumented function.
  void restore(const FiberSnapshot& snapshot);

 private:
  void switch_to_fiber(void (*body)());
  FiberSnapshot save();

  std::array<void*, 5> registers_;
  char* stack_ = nullptr;
  char* stack_pointer_;
  FiberSnapshot* initial_state_;
};

}  // namespace emulation
