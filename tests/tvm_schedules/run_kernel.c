// Calls a kernel that TVM compiled for another CPU architecture, without TVM's runtime.
// The arguments are FILE TYPE_CODE BITS RANK SIZES... for each tensor. The last tensor is the
// output, and is written back to its file.
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

enum { kMaxTensors = 8, kMaxRank = 4 };

typedef struct {
  void* sync_handle;
  int32_t num_task;
} TaskGroup;

static int run_serially(int (*task)(int, TaskGroup*, void*), void* closure, int task_count) {
  TaskGroup group = {NULL, 1};
  return task(0, &group, closure);
}

static void* allocate_workspace(int device_type, int device, uint64_t bytes, int code, int bits) {
  return aligned_alloc(64, (bytes + 63) / 64 * 64);
}

static int free_workspace(int device_type, int device, void* memory) {
  free(memory);
  return 0;
}

void* __TVMBackendParallelLaunch = run_serially;
void* __TVMBackendAllocWorkspace = allocate_workspace;
void* __TVMBackendFreeWorkspace = free_workspace;

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  for (int i = 0; i < count; ++i) fputs(parts[i], stderr);
}

int __tvm_ffi_main(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result);

int main(int argc, char** argv) {
  static DLTensor tensors[kMaxTensors];
  static int64_t shapes[kMaxTensors][kMaxRank];
  static TVMFFIAny arguments[kMaxTensors], result;
  const char* path = NULL;
  size_t bytes = 0;
  int tensor_count = 0;
  for (char** arg = argv + 1; *arg; ++tensor_count) {
    DLTensor* tensor = &tensors[tensor_count];
    path = *arg++;
    tensor->device.device_type = kDLCPU;
    tensor->dtype.code = atoi(*arg++);
    tensor->dtype.bits = atoi(*arg++);
    tensor->dtype.lanes = 1;
    tensor->ndim = atoi(*arg++);
    tensor->shape = shapes[tensor_count];
    bytes = tensor->dtype.bits / 8;
    for (int axis = 0; axis < tensor->ndim; ++axis) bytes *= tensor->shape[axis] = atoi(*arg++);
    tensor->data = allocate_workspace(kDLCPU, 0, bytes, 0, 0);
    if (fread(tensor->data, 1, bytes, fopen(path, "rb")) != bytes) return 1;
    arguments[tensor_count].type_index = kTVMFFIDLTensorPtr;
    arguments[tensor_count].v_ptr = tensor;
  }
  if (__tvm_ffi_main(NULL, arguments, tensor_count, &result)) return 1;
  return fwrite(tensors[tensor_count - 1].data, 1, bytes, fopen(path, "wb")) != bytes;
}
