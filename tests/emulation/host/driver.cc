// Replaces libcudart and libcuda under TVM's CUDA runtime with one GPU that uses host memory. It
// defines only the functions that TVM and native/ call.
//
// All streams share one queue, so work runs in the order of submission. Kernels run only when a
// later call needs their results, so that dependent launches can start ahead of them.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "emulation/gpu.h"
#include "emulation/launch_queue.h"

namespace {

using namespace emulation;

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kIllegalState = 401,
  kIllegalAddress = 700,
  kLaunchFailed = 719,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureIsolation = 905,
  kCaptureImplicit = 906,
  kCapturedEvent = 907,
};

enum CopyKind { kHostToDevice = 1, kDeviceToHost = 2 };
enum CaptureMode { kRelaxed = 2 };

constexpr size_t kTotalBytes = size_t{24} << 30;

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
  CopyKind kind;

  bool has_valid_pointers() const {
    return (kind == kDeviceToHost || find_allocation(to, bytes)) &&
           (kind == kHostToDevice || find_allocation(from, bytes));
  }
};

// Both kinds of node hold their arguments by value, so a graph replays those of its capture.
using Node = std::variant<KernelLaunch, Copy>;
using Graph = std::vector<Node>;

struct Stream {
  bool synchronizes_with_default_stream;
};

struct Event {
  std::chrono::steady_clock::time_point time;
  bool is_captured = false;
};

struct Capture {
  Stream* stream;
  CaptureMode mode;
  Graph graph = {};
  bool is_invalidated = false;
};

struct Function {
  const Kernel* kernel;
  size_t max_dynamic_shared_bytes = kDefaultSharedBytes;
};

// CUlaunchAttribute, CUlaunchConfig, and the leading fields of cudaDeviceProp.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  Dim3 grid, block;
  unsigned dynamic_shared_bytes;
  Stream* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct DeviceProperties {
  char identity[284];
  size_t total_bytes;
};

// MLC-LLM calls the driver from several threads.
using Lock = std::lock_guard<std::mutex>;
std::mutex mutex;

const Kernel* (*load_kernels)(const char* source);
std::optional<Capture> capture;
Stream* last_stream;

// Never destroyed, because TVM still frees memory while the process exits. A native program selects
// the thread order with EMULATION_ORDER.
LaunchQueue& queue = []() -> LaunchQueue& {
  auto* queue = new LaunchQueue;
  queue->order = parse_order(std::getenv("EMULATION_ORDER") ?: "forward");
  return *queue;
}();

// A GPU would also fail every later call, and TVM's destructors would then abort the process.
Status synchronize() {
  queue.flush();
  return std::exchange(queue.has_trapped, false) ? kLaunchFailed : kSuccess;
}

bool is_capturing(const Stream* stream) { return capture && capture->stream == stream; }

Status invalidate_capture(Status status) {
  capture->is_invalidated = true;
  return status;
}

Status check_default_stream(const Stream* stream) {
  if (stream || !capture || !capture->stream->synchronizes_with_default_stream) return kSuccess;
  return invalidate_capture(kCaptureImplicit);
}

// For calls that allocate or synchronize, which only a relaxed capture permits.
Status check_unsafe_call() {
  return capture && capture->mode != kRelaxed ? invalidate_capture(kCaptureUnsupported) : kSuccess;
}

Status run_node(const Node& node) {
  if (!std::visit([](const auto& work) { return work.has_valid_pointers(); }, node)) {
    return kIllegalAddress;
  }
  if (const auto* launch = std::get_if<KernelLaunch>(&node)) {
    queue.enqueue(*launch);
    return kSuccess;
  }
  if (Status status = synchronize()) return status;
  const Copy& copy = std::get<Copy>(node);
  std::memmove(copy.to, copy.from, copy.bytes);
  queue.log += "copy " + std::to_string(copy.kind) + ' ' + std::to_string(copy.bytes) + '\n';
  return kSuccess;
}

// As on a GPU, captured work does not run until its graph is launched.
Status submit(Stream* stream, Node node) {
  if (Status status = check_default_stream(stream)) return status;
  if (is_capturing(stream)) {
    if (capture->is_invalidated) return kCaptureInvalidated;
    capture->graph.push_back(std::move(node));
    return kSuccess;
  }
  if (std::exchange(last_stream, stream) != stream) queue.flush();
  return run_node(node);
}

template <typename T, typename Value>
Status set_result(T* result, Value value) {
  *result = value;
  return kSuccess;
}

template <typename T>
Status destroy(T* object) {
  delete object;
  return kSuccess;
}

const char* get_status_message(Status status) {
  switch (status) {
    case kSuccess: return "no error";
    case kInvalidValue: return "invalid argument";
    case kOutOfMemory: return "out of memory";
    case kInvalidDevice: return "invalid device ordinal";
    case kInvalidImage: return "the kernels cannot be emulated";
    case kIllegalState: return "the stream is in the wrong capture state";
    case kIllegalAddress: return "a graph uses memory that was freed after its capture";
    case kLaunchFailed: return "unspecified launch failure";
    case kNotSupported: return "not emulated";
    case kCaptureInvalidated: return "an earlier error invalidated the capture";
    case kCaptureIsolation: return "a capturing stream waited for work outside its capture";
    case kCapturedEvent: return "the event was recorded in a capturing stream";
    case kCaptureUnsupported: return "not permitted while a stream is capturing";
    case kCaptureImplicit: return "the default stream was used while another was capturing";
  }
  return "unknown error";
}

}  // namespace

extern "C" {

void emulation_set_kernel_loader(decltype(load_kernels) loader) { load_kernels = loader; }

void emulation_set_order(const char* name) {
  const Lock lock(mutex);
  queue.flush();
  queue.order = parse_order(name);
}

// Runs the queued kernels, and returns the lines that were logged since the last call. Besides
// LaunchQueue's, they are "copy KIND BYTES", "begin_graph" and "end_graph".
const char* emulation_take_log() {
  static std::string& text = *new std::string;
  const Lock lock(mutex);
  queue.flush();
  text = std::exchange(queue.log, {});
  return text.c_str();
}

// Errors. Every call reports its own, so none is ever left pending.

const char* cudaGetErrorName(Status status) { return get_status_message(status); }
const char* cudaGetErrorString(Status status) { return get_status_message(status); }
Status cuGetErrorName(Status status, const char** text) {
  return set_result(text, get_status_message(status));
}
Status cuGetErrorString(Status status, const char** text) { return cuGetErrorName(status, text); }
Status cudaGetLastError() { return kSuccess; }
Status cudaPeekAtLastError() { return kSuccess; }

// The device

Status cudaGetDeviceCount(int* count) { return set_result(count, 1); }
Status cudaGetDevice(int* device) { return set_result(device, 0); }
Status cudaSetDevice(int device) { return device == 0 ? kSuccess : kInvalidDevice; }

Status cuDeviceGetName(char* name, int length, int) {
  std::snprintf(name, length, "Emulated sm_%d", get_gpu().sm_version);
  return kSuccess;
}

Status cudaGetDeviceProperties(DeviceProperties* properties, int) {
  cuDeviceGetName(properties->identity, sizeof properties->identity, 0);
  return set_result(&properties->total_bytes, kTotalBytes);
}

// The numbers are cudaDeviceAttr's, and the clock and the L2 size an RTX 3090's.
Status cudaDeviceGetAttribute(int* value, int attribute, int) {
  const Gpu gpu = get_gpu();
  switch (attribute) {
    case 1: return set_result(value, kMaxThreadsPerBlock);
    case 2: return set_result(value, kMaxBlock.x);
    case 3: return set_result(value, kMaxBlock.y);
    case 4: return set_result(value, kMaxBlock.z);
    case 8: return set_result(value, kDefaultSharedBytes);
    case 10: return set_result(value, kWarpSize);
    case 12: return set_result(value, 65536);    // Registers of a block
    case 13: return set_result(value, 1695000);  // Clock, kHz
    case 16: return set_result(value, gpu.sm_count);
    case 38: return set_result(value, 6 << 20);  // L2 bytes
    case 75: return set_result(value, gpu.sm_version / 10);
    case 76: return set_result(value, gpu.sm_version % 10);
    case 81: return set_result(value, gpu.shared_bytes_per_sm);
    case 97: return set_result(value, gpu.get_max_shared_bytes_per_block());
    default: return kNotSupported;
  }
}

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

// Memory

Status cudaMalloc(void** pointer, size_t bytes) {
  const Lock lock(mutex);
  if (Status status = check_unsafe_call()) return status;
  *pointer = bytes > kTotalBytes - get_allocated_bytes() ? nullptr : allocate_global(bytes);
  return *pointer ? kSuccess : kOutOfMemory;
}

Status cudaFree(void* pointer) {
  const Lock lock(mutex);
  if (Status status = check_unsafe_call()) return status;
  queue.flush();
  return free_global(pointer) ? kSuccess : kInvalidValue;
}

Status cudaMallocHost(void** pointer, size_t bytes) {
  const Lock lock(mutex);
  if (Status status = check_unsafe_call()) return status;
  return posix_memalign(pointer, 256, bytes) ? kOutOfMemory : kSuccess;
}

Status cudaFreeHost(void* pointer) {
  const Lock lock(mutex);
  if (Status status = check_unsafe_call()) return status;
  queue.flush();
  std::free(pointer);
  return kSuccess;
}

Status cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  const Lock lock(mutex);
  *total_bytes = kTotalBytes;
  return set_result(free_bytes, kTotalBytes - get_allocated_bytes());
}

Status cudaMemcpyAsync(void* to, const void* from, size_t bytes, CopyKind kind, Stream* stream) {
  const Lock lock(mutex);
  if (bytes == 0) return kSuccess;
  const Copy copy{to, from, bytes, kind};
  return copy.has_valid_pointers() ? submit(stream, copy) : kInvalidValue;
}

Status cudaMemcpyPeerAsync() { return kInvalidDevice; }

// Streams and events

Status cudaStreamCreateWithFlags(Stream** stream, unsigned is_non_blocking) {
  return set_result(stream, new Stream{!is_non_blocking});
}
Status cudaStreamCreate(Stream** stream) { return cudaStreamCreateWithFlags(stream, 0); }
Status cudaStreamDestroy(Stream* stream) { return destroy(stream); }

// A capture that forks into a second stream is not emulated.
Status cudaStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  const Lock lock(mutex);
  if (Status status = check_default_stream(stream)) return status;
  if (!capture || is_capturing(stream) == event->is_captured) return kSuccess;
  return invalidate_capture(event->is_captured ? kNotSupported : kCaptureIsolation);
}

Status cudaStreamSynchronize(Stream* stream) {
  const Lock lock(mutex);
  if (is_capturing(stream)) return invalidate_capture(kCaptureUnsupported);
  if (Status status = check_default_stream(stream)) return status;
  if (Status status = check_unsafe_call()) return status;
  return synchronize();
}

Status cudaEventCreate(Event** event) { return set_result(event, new Event); }
Status cudaEventDestroy(Event* event) { return destroy(event); }

Status cudaEventRecord(Event* event, Stream* stream) {
  const Lock lock(mutex);
  if (Status status = check_default_stream(stream)) return status;
  queue.flush();
  return set_result(event, Event{std::chrono::steady_clock::now(), is_capturing(stream)});
}

Status cudaEventSynchronize(Event* event) {
  const Lock lock(mutex);
  if (event->is_captured) return capture ? invalidate_capture(kCapturedEvent) : kCapturedEvent;
  if (Status status = check_unsafe_call()) return status;
  return synchronize();
}

Status cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  if (start->is_captured || end->is_captured) return kCapturedEvent;
  const std::chrono::duration<float, std::milli> elapsed = end->time - start->time;
  return set_result(milliseconds, elapsed.count());
}

// Graphs. One stream can capture at a time.

Status cudaStreamBeginCapture(Stream* stream, CaptureMode mode) {
  const Lock lock(mutex);
  if (!stream) return kCaptureUnsupported;
  if (capture) return is_capturing(stream) ? kIllegalState : kNotSupported;
  return set_result(&capture, Capture{stream, mode});
}

Status cudaStreamEndCapture(Stream* stream, Graph** graph) {
  const Lock lock(mutex);
  if (!is_capturing(stream)) return kIllegalState;
  *graph = capture->is_invalidated ? nullptr : new Graph(std::move(capture->graph));
  capture.reset();
  return *graph ? kSuccess : kCaptureInvalidated;
}

Status cudaGraphInstantiate(Graph** copy, Graph* graph) {
  return graph ? set_result(copy, new Graph(*graph)) : kInvalidValue;
}
Status cudaGraphDestroy(Graph* graph) { return destroy(graph); }
Status cudaGraphExecDestroy(Graph* graph) { return destroy(graph); }

// No chain of dependent launches enters or leaves a graph.
Status cudaGraphLaunch(Graph* graph, Stream* stream) {
  const Lock lock(mutex);
  if (is_capturing(stream)) return invalidate_capture(kCaptureUnsupported);
  if (Status status = check_default_stream(stream)) return status;
  Status status = kSuccess;
  queue.flush();
  queue.log += "begin_graph\n";
  for (size_t index = 0; index < graph->size() && !status; ++index) {
    status = run_node((*graph)[index]);
  }
  queue.flush();
  queue.log += "end_graph\n";
  return status;
}

// Kernels. A module is its table of kernels, and stays loaded.

Status cuModuleLoadData(const Kernel** module, const char* image) {
  *module = load_kernels(image);
  return *module ? kSuccess : kInvalidImage;
}

Status cuModuleUnload(const Kernel*) { return kSuccess; }

Status cuModuleGetFunction(Function** function, const Kernel* module, const char* name) {
  return set_result(function, new Function{&find_kernel(module, name)});
}

// Static shared memory is known only at launch, where the scheduler checks the total.
Status cuFuncGetAttribute(int* value, int attribute, Function*) {
  constexpr int kStaticSharedSizeBytes = 1;
  return attribute == kStaticSharedSizeBytes ? set_result(value, 0) : kNotSupported;
}

Status cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int kMaxDynamicSharedSizeBytes = 8;
  if (attribute != kMaxDynamicSharedSizeBytes) return kNotSupported;
  if (size_t(value) > get_gpu().get_max_shared_bytes_per_block()) return kInvalidValue;
  return set_result(&function->max_dynamic_shared_bytes, value);
}

Status emulation_launch(const Kernel* kernel, const LaunchShape* shape, void** arguments,
                        Stream* stream) {
  const Lock lock(mutex);
  return submit(stream, KernelLaunch(*kernel, *shape, arguments, false));
}

Status cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments, void**) {
  constexpr int kProgrammaticStreamSerialization = 6;
  if (config->dynamic_shared_bytes > function->max_dynamic_shared_bytes) return kInvalidValue;
  bool is_dependent = false;
  for (unsigned index = 0; index < config->attribute_count; ++index) {
    if (config->attributes[index].id != kProgrammaticStreamSerialization) return kNotSupported;
    is_dependent = config->attributes[index].value[0];
  }
  if (is_dependent && !get_gpu().has_dependent_launch()) return kNotSupported;
  const LaunchShape shape{config->grid, config->block, config->dynamic_shared_bytes};
  const Lock lock(mutex);
  return submit(config->stream, KernelLaunch(*function->kernel, shape, arguments, is_dependent));
}

Status cuTensorMapEncodeTiled() { return kNotSupported; }
}
