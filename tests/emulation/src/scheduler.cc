#include "scheduler.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "emulation/threads.h"
#include "fiber.h"

emulation::Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
namespace {

enum class State { kRunnable, kAtCollective, kAtActiveMask, kAtBarrier, kAtGridWait, kExited };

struct ThreadStatus {
  State state;
  int line;
  uint32_t mask;
  WarpOperation operation;
  void* record;
};

struct Thread : ThreadStatus {
  Dim3 position;
  Fiber fiber;
};

struct Warp {
  Thread* lanes;
  unsigned size;

  template <typename Predicate>
  uint32_t select_lanes(Predicate predicate) const {
    uint32_t mask = 0;
    for (unsigned lane = 0; lane < size; ++lane) mask |= uint32_t{predicate(lanes[lane])} << lane;
    return mask;
  }
};

Thread threads[kMaxThreadsPerBlock];
Thread* running_thread;
const Kernel* running_kernel;
void** running_arguments;
Order running_order;
bool are_earlier_grids_complete, has_trapped;

uint64_t volume(Dim3 extent) { return uint64_t{extent.x} * extent.y * extent.z; }

Dim3 unflatten_index(Dim3 extent, uint64_t index) {
  return {unsigned(index % extent.x), unsigned(index / extent.x % extent.y),
          unsigned(index / extent.x / extent.y)};
}

uint64_t get_ordered_index(uint64_t step, uint64_t count) {
  return running_order == Order::kForward ? step : count - 1 - step;
}

void suspend_in_state(State state) {
  running_thread->state = state;
  running_thread->fiber.suspend();
}

// Fibers are reused, since starting one is slow.
void run_kernels_forever() {
  for (;;) {
    suspend_in_state(State::kExited);
    running_kernel->invoke(running_arguments);
  }
}

bool complete_collective(Warp warp) {
  const uint32_t live = warp.select_lanes([](Thread& t) { return t.state != State::kExited; });
  for (unsigned first = 0; first < warp.size; ++first) {
    const Thread& leader = warp.lanes[first];
    if (leader.state != State::kAtCollective) continue;
    const uint32_t arrived = warp.select_lanes([&](Thread& t) {
      return t.state == leader.state && t.operation == leader.operation && t.mask == leader.mask;
    });
    if (arrived != (leader.mask & live)) continue;
    void* records[kWarpSize] = {};
    for (unsigned lane = 0; lane < warp.size; ++lane) {
      if (!(arrived >> lane & 1)) continue;
      records[lane] = warp.lanes[lane].record;
      warp.lanes[lane].state = State::kRunnable;
    }
    leader.operation(records);
    return true;
  }
  return false;
}

// The earliest line goes first, so that lanes in a branch catch up with those past it.
bool complete_active_mask(Warp warp) {
  const Thread* earliest = nullptr;
  for (Thread* t = warp.lanes; t < warp.lanes + warp.size; ++t) {
    if (t->state == State::kAtActiveMask && (!earliest || t->line < earliest->line)) earliest = t;
  }
  if (!earliest) return false;
  const uint32_t active = warp.select_lanes(
      [&](Thread& t) { return t.state == State::kAtActiveMask && t.line == earliest->line; });
  for (unsigned lane = 0; lane < warp.size; ++lane) {
    if (!(active >> lane & 1)) continue;
    warp.lanes[lane].mask = active;
    warp.lanes[lane].state = State::kRunnable;
  }
  return true;
}

[[noreturn]] void abort_grid() {
  std::fprintf(stderr, "%s executed trap\n", running_kernel->name);
  for (Thread* t = threads; t < threads + volume(blockDim); ++t) t->fiber.save_and_rewind();
  has_trapped = false;
  running_thread = nullptr;
  running_kernel = nullptr;
  throw Trap();
}

bool has_grid_wait(const Thread* first, unsigned count) {
  return std::any_of(first, first + count, [](auto& t) { return t.state == State::kAtGridWait; });
}

void run_warp_to_barrier(Warp warp) {
  do {
    for (unsigned step = 0; step < warp.size; ++step) {
      Thread& thread = warp.lanes[get_ordered_index(step, warp.size)];
      if (thread.state != State::kRunnable) continue;
      running_thread = &thread;
      threadIdx = thread.position;
      thread.fiber.resume();
      if (has_trapped) abort_grid();
    }
    running_thread = nullptr;
  } while (complete_collective(warp) ||
           (!has_grid_wait(warp.lanes, warp.size) && complete_active_mask(warp)));
  if (has_grid_wait(warp.lanes, warp.size)) return;
  const uint32_t blocked_lanes =
      warp.select_lanes([](Thread& t) { return t.state == State::kAtCollective; });
  if (blocked_lanes) {
    fail("deadlock: lanes %08x of warp %td wait at a warp instruction that others never reach",
         blocked_lanes, (warp.lanes - threads) / kWarpSize);
  }
}

// Returns false once every thread has exited.
bool release_barrier(unsigned count) {
  const Thread* waiter = std::find_if(threads, threads + count,
                                      [](Thread& t) { return t.state == State::kAtBarrier; });
  if (waiter == threads + count) return false;
  for (unsigned index = 0; index < count; ++index) {
    Thread& thread = threads[index];
    if (thread.state == State::kExited) {
      fail("divergent barrier: thread %u exited without reaching line %d", index, waiter->line);
    }
    if (thread.line != waiter->line) {
      fail("divergent barrier: threads wait on lines %d and %d", waiter->line, thread.line);
    }
    thread.state = State::kRunnable;
  }
  return true;
}

// Returns false if the block has stopped at griddepcontrol.wait, and true if it has exited.
bool run_block(unsigned count) {
  const unsigned warps = (count + kWarpSize - 1) / kWarpSize;
  do {
    for (unsigned step = 0; step < warps; ++step) {
      const unsigned first = get_ordered_index(step, warps) * kWarpSize;
      run_warp_to_barrier({threads + first, std::min(kWarpSize, count - first)});
    }
    if (has_grid_wait(threads, count)) return false;
  } while (release_barrier(count));
  return true;
}

void check_extent(const char* what, Dim3 extent, Dim3 limit) {
  if (!extent.x || !extent.y || !extent.z || extent.x > limit.x || extent.y > limit.y ||
      extent.z > limit.z) {
    fail("a %s of (%u, %u, %u) is outside CUDA's limits", what, extent.x, extent.y, extent.z);
  }
}

}  // namespace

struct SuspendedBlock {
  Dim3 index;
  SharedMemorySnapshot shared_memory;
  std::vector<std::pair<ThreadStatus, FiberSnapshot>> threads;
};

Grid::Grid(const Kernel& kernel, const LaunchShape& shape, std::vector<void*> arguments,
           Order order)
    : kernel_(kernel), shape_(shape), arguments_(std::move(arguments)), order_(order) {}

Grid::~Grid() = default;

void Grid::activate() {
  running_kernel = &kernel_;
  running_arguments = arguments_.data();
  running_order = order_;
  check_extent("grid", shape_.grid, kMaxGrid);
  check_extent("block", shape_.block, kMaxBlock);
  const unsigned count = volume(shape_.block);
  const unsigned limit = std::min(kernel_.max_threads, kMaxThreadsPerBlock);
  if (count > limit) fail("a block of %u threads is over the limit of %u", count, limit);
  gridDim = shape_.grid;
  blockDim = shape_.block;
  for (unsigned index = 0; index < count; ++index) {
    running_thread = &threads[index];
    running_thread->position = unflatten_index(blockDim, index);
    running_thread->fiber.start(run_kernels_forever);
  }
  running_thread = nullptr;
  activate_shared_layout(shared_layout_, shape_.dynamic_shared_bytes);
}

void Grid::start_blocks() {
  has_started_ = true;
  const unsigned count = volume(blockDim);
  for (uint64_t step = 0; step < volume(gridDim); ++step) {
    blockIdx = unflatten_index(gridDim, get_ordered_index(step, volume(gridDim)));
    reset_shared_memory(count);
    for (unsigned index = 0; index < count; ++index) threads[index].state = State::kRunnable;
    if (run_block(count)) continue;
    SuspendedBlock block{blockIdx, save_shared_memory(count), {}};
    block.threads.reserve(count);
    suspended_bytes_ += get_shared_bytes_in_use();
    for (Thread* thread = threads; thread < threads + count; ++thread) {
      const auto& saved = block.threads.emplace_back(*thread, thread->fiber.save_and_rewind());
      suspended_bytes_ += sizeof saved + saved.second.stack.size();
    }
    suspended_blocks_.push_back(std::move(block));
  }
}

void Grid::run_until_wait() {
  activate();
  are_earlier_grids_complete = false;
  start_blocks();
  running_kernel = nullptr;
}

size_t Grid::run_to_completion() {
  activate();
  are_earlier_grids_complete = true;
  if (!has_started_) start_blocks();
  for (SuspendedBlock& block : suspended_blocks_) {
    blockIdx = block.index;
    restore_shared_memory(std::move(block.shared_memory));
    Thread* thread = threads;
    for (auto& [status, snapshot] : block.threads) {
      if (status.state == State::kAtGridWait) status.state = State::kRunnable;
      static_cast<ThreadStatus&>(*thread) = status;
      thread++->fiber.restore(snapshot);
    }
    run_block(block.threads.size());
  }
  running_kernel = nullptr;
  return get_shared_bytes_in_use();
}

const Kernel& find_kernel(const Kernel* table, const char* name) {
  for (; table->name; ++table) {
    if (std::strcmp(table->name, name) == 0) return *table;
  }
  fail("there is no kernel named %s", name);
}

Order parse_order(const char* name) {
  if (std::strcmp(name, "forward") == 0) return Order::kForward;
  if (std::strcmp(name, "reverse") == 0) return Order::kReverse;
  fail("the order is forward or reverse, not %s", name);
}

void fail(const char* format, ...) {
  if (running_kernel) std::fprintf(stderr, "%s: ", running_kernel->name);
  if (running_thread) {
    std::fprintf(stderr, "block (%u, %u, %u), thread %u: ", blockIdx.x, blockIdx.y, blockIdx.z,
                 thread_index());
  }
  va_list values;
  va_start(values, format);
  std::vfprintf(stderr, format, values);
  va_end(values);
  std::fputc('\n', stderr);
  std::_Exit(EXIT_FAILURE);
}

unsigned thread_index() { return running_thread - threads; }

void block_barrier(int line) {
  running_thread->line = line;
  suspend_in_state(State::kAtBarrier);
}

void wait_for_earlier_grids() {
  if (!are_earlier_grids_complete) suspend_in_state(State::kAtGridWait);
}

void trap_grid() {
  has_trapped = true;
  running_thread->fiber.suspend();
}

void warp_collective(uint32_t mask, WarpOperation operation, void* record) {
  if (!(mask >> thread_index() % kWarpSize & 1)) fail("the mask %08x leaves out its caller", mask);
  running_thread->mask = mask;
  running_thread->operation = operation;
  running_thread->record = record;
  suspend_in_state(State::kAtCollective);
}

uint32_t active_mask(int line) {
  running_thread->line = line;
  suspend_in_state(State::kAtActiveMask);
  return running_thread->mask;
}

}  // namespace emulation
