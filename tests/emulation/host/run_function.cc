// Calls one function of TVM's compiled host code, and gives it the few runtime services it needs.
// TVM's own runtime is not linked, so the program starts at once under AddressSanitizer.
//
// Usage: PROGRAM ORDER FUNCTION [KERNEL=TAG,TAG,... ...] -- [ARGUMENT ...]
// An argument is "int N", "float X" or "tensor TYPE_CODE BITS RANK EXTENT... FILE". Tensor files
// are rewritten with the results. With "late_tensor" for "tensor", the content arrives from a
// kernel that is launched ahead of the function's own. Each launch prints one line.
#include <dlfcn.h>
#include <tvm/ffi/c_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "emulation/launch_queue.h"
#include "emulation/shared_memory.h"

namespace {

using emulation::fail;

struct Buffer {
  void* data;
  size_t bytes;
};

emulation::LaunchQueue queue;
std::map<char*, std::string> late_contents;
std::map<std::string, std::string> launch_tags_by_kernel;
std::map<std::string, Buffer> buffers_by_file;

void* allocate(size_t bytes) {
  void* data = emulation::allocate_global(bytes);
  if (!data) fail("cannot allocate %zu bytes", bytes);
  return data;
}

void write_late_tensors() {
  for (const auto& [data, content] : late_contents) content.copy(data, content.size());
}

void flush_queue() {
  queue.flush();
  if (queue.has_trapped) fail("the launch failed");
}

void* load_buffer(const std::string& path, size_t bytes) {
  auto [entry, is_new] = buffers_by_file.try_emplace(path);
  if (is_new) {
    entry->second = {allocate(bytes), bytes};
    FILE* file = std::fopen(path.c_str(), "rb");
    if (!file || std::fread(entry->second.data, 1, bytes, file) != bytes) {
      fail("cannot read %s", path.c_str());
    }
    std::fclose(file);
  }
  return entry->second.data;
}

void save_buffers() {
  for (const auto& [path, buffer] : buffers_by_file) {
    FILE* file = std::fopen(path.c_str(), "wb");
    if (!file || std::fwrite(buffer.data, 1, buffer.bytes, file) != buffer.bytes) {
      fail("cannot write %s", path.c_str());
    }
    std::fclose(file);
  }
}

DLTensor* parse_tensor(std::istream& words, bool is_late) {
  int code, bits, rank;
  words >> code >> bits >> rank;
  int64_t* shape = new int64_t[rank];
  int64_t* strides = new int64_t[rank];
  for (int axis = 0; axis < rank; ++axis) words >> shape[axis];
  int64_t elements = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    strides[axis] = elements;
    elements *= shape[axis];
  }
  std::string path;
  words >> path;
  const size_t bytes = elements * bits / 8;
  char* data = static_cast<char*>(load_buffer(path, bytes));
  if (is_late && late_contents.try_emplace(data, data, bytes).second) {
    std::memset(data, emulation::kPoisonByte, bytes);
  }
  return new DLTensor{data,  {kDLCUDA, 0}, rank, {uint8_t(code), uint8_t(bits), 1},
                      shape, strides,      0};
}

TVMFFIAny parse_argument(const char* text) {
  std::istringstream words(text);
  std::string kind;
  words >> kind;
  TVMFFIAny argument{};
  if (kind == "tensor" || kind == "late_tensor") {
    argument.type_index = kTVMFFIDLTensorPtr;
    argument.v_ptr = parse_tensor(words, kind == "late_tensor");
  } else if (kind == "int") {
    argument.type_index = kTVMFFIInt;
    words >> argument.v_int64;
  } else {
    argument.type_index = kTVMFFIFloat;
    words >> argument.v_float64;
  }
  if (!words) fail("cannot read the argument \"%s\"", text);
  return argument;
}

// Reads the values that follow a kernel's own arguments as TVM's LaunchParamConfig does.
// Returns the shape, and whether the launch is a programmatic dependent launch.
std::pair<emulation::LaunchShape, bool> parse_launch_parameters(const std::string& tags,
                                                                const TVMFFIAny* values) {
  bool is_dependent = false;
  emulation::LaunchShape shape{{1, 1, 1}, {1, 1, 1}, 0};
  const std::map<std::string, unsigned*> extents{
      {"blockIdx.x", &shape.grid.x},   {"blockIdx.y", &shape.grid.y},
      {"blockIdx.z", &shape.grid.z},   {"threadIdx.x", &shape.block.x},
      {"threadIdx.y", &shape.block.y}, {"threadIdx.z", &shape.block.z},
      // After the TIRx split, a kernel with launch bounds has these names instead.
      {"grid.x", &shape.grid.x},       {"grid.y", &shape.grid.y},
      {"grid.z", &shape.grid.z},       {"block.x", &shape.block.x},
      {"block.y", &shape.block.y},     {"block.z", &shape.block.z}};
  std::istringstream list(tags);
  for (std::string tag; std::getline(list, tag, ',');) {
    if (extents.count(tag)) {
      // TVM launches an empty extent as 1, so the kernel must guard against that itself.
      if (const int64_t extent = values++->v_int64) *extents.at(tag) = extent;
    } else if (tag == "tirx.use_dyn_shared_memory" || tag == "dynamic_smem_bytes") {
      shape.dynamic_shared_bytes = values++->v_int64;
    } else if (tag == "tirx.use_programtic_dependent_launch") {
      is_dependent = true;
    } else if (tag == "programmatic_stream_serialization") {
      is_dependent = values++->v_int64;
    } else {
      fail("the launch parameter %s is not emulated", tag.c_str());
    }
  }
  return {shape, is_dependent};
}

void launch_kernel(const char* name, TVMFFIAny* values) {
  const emulation::Kernel& kernel = emulation::find_kernel(emulated_kernels, name);
  std::list<float> narrowed;
  std::vector<void*> arguments;
  for (size_t i = 0; i < kernel.argument_count; ++i) {
    if (values[i].type_index == kTVMFFIFloat && kernel.argument_bytes[i] == sizeof(float)) {
      arguments.push_back(&narrowed.emplace_back(values[i].v_float64));
    } else {
      arguments.push_back(&values[i].v_int64);
    }
  }
  const auto [shape, is_dependent] =
      parse_launch_parameters(launch_tags_by_kernel.at(name), values + kernel.argument_count);
  queue.enqueue({kernel, shape, arguments.data(), is_dependent});
}

}  // namespace

// Host code reaches the runtime through these pointers. A function's handle here is its name.
extern "C" {

int (*__TVMFFIEnvModLookupFromImports)(void*, const char*, const void**) =
    [](void*, const char* name, const void** handle) {
      *handle = name;
      return 0;
    };

int (*__TVMFFIHandleInitOnce)(void**, int (*)(void**)) = [](void** handle, int (*look_up)(void**)) {
  return look_up(handle);
};

int (*__TVMFFIFunctionCall)(const char*, TVMFFIAny*, int,
                            TVMFFIAny*) = [](const char* name, TVMFFIAny* values, int, TVMFFIAny*) {
  if (name != std::string("__tvm_set_device")) launch_kernel(name, values);
  return 0;
};

int (*__TVMBackendSetDevice)(int, int) = [](int, int) { return 0; };

void* (*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) =
    [](int, int, uint64_t bytes, int, int) { return allocate(bytes); };

int (*__TVMBackendFreeWorkspace)(int, int, void*) = [](int, int, void* data) {
  flush_queue();
  emulation::free_global(data);
  return 0;
};

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  std::string message;
  for (int32_t i = 0; i < count; ++i) message += parts[i] ? parts[i] : "";
  fail("%s: %s", kind, message.c_str());
}

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  fail("%s: %s", kind, message);
}
}

int main(int, char** words) {
  queue.order = emulation::parse_order(*++words);
  const std::string name = *++words;
  for (std::string word; (word = *++words) != "--";) {
    const size_t split = word.find('=');
    launch_tags_by_kernel[word.substr(0, split)] = word.substr(split + 1);
  }
  std::vector<TVMFFIAny> arguments;
  while (*++words) arguments.push_back(parse_argument(*words));

  void* function = dlsym(RTLD_DEFAULT, ("__tvm_ffi_" + name).c_str());
  if (!function) fail("there is no function named %s", name.c_str());
  const auto writer = emulation::KernelAdapter<write_late_tensors>::describe("write_late_tensors");
  queue.enqueue({writer, {{1, 1, 1}, {1, 1, 1}, 0}, nullptr, false});
  TVMFFIAny result{};
  const auto call = reinterpret_cast<TVMFFISafeCallType>(function);
  if (call(nullptr, arguments.data(), arguments.size(), &result)) fail("%s failed", name.c_str());
  flush_queue();
  // The first line is that of `writer`.
  std::fputs(queue.log.c_str() + queue.log.find('\n') + 1, stdout);
  save_buffers();
}
