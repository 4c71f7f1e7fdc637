// omniquant_check DIRECTORY [--benchmark]
// Checks the edge cases against NumPy's outputs in DIRECTORY, and times the model's matrices.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace {

using namespace omniquant;
using Bytes = std::vector<char>;

// Well above any GPU's L2 cache, so that every matrix is read from DRAM, as in a real model.
constexpr size_t kWorkingSetBytes = size_t{256} << 20;
constexpr size_t kMaxCopies = 64;
constexpr int kReplayCount = 10;

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void check_size(const Bytes& test_case, size_t required_bytes) {
  if (required_bytes > test_case.size()) {
    throw std::runtime_error("a test case file is truncated; generate it again");
  }
}

class DeviceMemory {
 public:
  void* upload(const char* data, size_t bytes) {
    void* pointer;
    check_cuda(cudaMalloc(&pointer, bytes));
    owned_.emplace_back(pointer, cudaFree);
    check_cuda(cudaMemcpy(pointer, data, bytes, cudaMemcpyHostToDevice));
    return pointer;
  }

 private:
  std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> owned_;
};

bool is_written(const Array& array) {
  return array.role == Role::kOutput || array.role == Role::kScratch;
}

template <typename T>
T read_element(const char* data, size_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof value, sizeof value);
  return value;
}

double read_float(const Bytes& data, const std::string& dtype, size_t index) {
  if (dtype == "float32") return read_element<float>(data.data(), index);
  const int bits = read_element<uint16_t>(data.data(), index);
  const int fraction_bits = dtype == "float16" ? 10 : 7;
  const int max_exponent = 0x7FFF >> fraction_bits;
  const int exponent = bits >> fraction_bits & max_exponent;
  const int implicit_bit = 1 << fraction_bits;
  if (exponent == max_exponent) return INFINITY;
  const int mantissa = bits % implicit_bit + (exponent ? implicit_bit : 0);
  const int power = std::max(exponent, 1) - max_exponent / 2 - fraction_bits;
  return std::ldexp(bits >> 15 ? -mantissa : mantissa, power);
}

// Returns max |actual - expected| / max |expected|. `test_case` holds the concatenated inputs and
// then the expected float32 output. A smaller `tokens` uses a prefix of each array.
double measure_error(const Linear& linear, const Bytes& test_case, long long tokens) {
  const std::vector<Array> arrays = linear.arrays(tokens);
  const std::vector<Array> stored_arrays = linear.arrays(edge_token_counts().back());
  DeviceMemory memory;
  std::vector<void*> pointers;
  size_t offset = 0, output = 0;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (is_written(arrays[i])) {
      // NaN in every float type, so that an unwritten element is detected.
      pointers.push_back(memory.upload(Bytes(arrays[i].bytes, '\xff').data(), arrays[i].bytes));
      if (arrays[i].role == Role::kOutput) output = i;
    } else {
      check_size(test_case, offset + stored_arrays[i].bytes);
      pointers.push_back(memory.upload(test_case.data() + offset, arrays[i].bytes));
      offset += stored_arrays[i].bytes;
    }
  }
  check_cuda(linear.launch(pointers.data(), tokens, nullptr));
  Bytes result(arrays[output].bytes);
  check_cuda(cudaMemcpy(result.data(), pointers[output], result.size(), cudaMemcpyDeviceToHost));

  const std::string dtype = arrays[output].dtype;
  const size_t count = result.size() / (dtype == "float32" ? 4 : 2);
  check_size(test_case, offset + 4 * count);
  double error = 0, largest = 0;
  for (size_t i = 0; i < count; ++i) {
    const double expected = read_element<float>(test_case.data() + offset, i);
    const double difference = std::abs(read_float(result, dtype, i) - expected);
    error = std::isfinite(difference) ? std::max(error, difference) : INFINITY;
    largest = std::max(largest, std::abs(expected));
  }
  return error / largest;
}

bool check_kernel(const Linear& linear, const std::string& directory) {
  const std::string path = directory + "/" + linear.name + ".bin";
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path + " is missing; pass the directory of kernels.cu");
  const Bytes test_case(std::istreambuf_iterator<char>(file), {});
  double max_error = 0;
  for (long long tokens : edge_token_counts()) {
    max_error = std::max(max_error, measure_error(linear, test_case, tokens));
  }
  const bool correct = max_error < linear.tolerance;
  std::printf("%-56s error %.1e  %s\n", linear.name, max_error, correct ? "correct" : "WRONG");
  return correct;
}

// Any bits are valid quantized weights. These are also small and finite in both 16-bit float types.
Bytes make_random_bytes(size_t count) {
  Bytes bytes(count);
  std::minstd_rand generator;
  for (size_t i = 0; i < count; ++i) bytes[i] = generator() >> 8 & (i % 2 ? 0xAF : 0xFF);
  return bytes;
}

double measure_microseconds(const Linear& linear, long long tokens) {
  const std::vector<Array> arrays = linear.arrays(tokens);
  size_t matrix_bytes = 0, largest = 0;
  for (const Array& array : arrays) {
    if (array.role == Role::kMatrix) matrix_bytes += array.bytes;
    largest = std::max(largest, array.bytes);
  }
  const Bytes random = make_random_bytes(largest);
  DeviceMemory memory;
  const size_t copy_count = std::min(kWorkingSetBytes / matrix_bytes + 2, kMaxCopies);
  std::vector<std::vector<void*>> copies(copy_count);
  for (std::vector<void*>& copy : copies) {
    for (size_t i = 0; i < arrays.size(); ++i) {
      const bool is_shared = &copy != &copies[0] && arrays[i].role != Role::kMatrix;
      copy.push_back(is_shared ? copies[0][i] : memory.upload(random.data(), arrays[i].bytes));
    }
  }

  // Replayed from a graph, since a launch from the host takes longer than a small kernel.
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaEvent_t start, end;
  check_cuda(cudaStreamCreate(&stream));
  check_cuda(linear.launch(copies[0].data(), tokens, stream));
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  for (const auto& copy : copies) check_cuda(linear.launch(copy.data(), tokens, stream));
  check_cuda(cudaStreamEndCapture(stream, &graph));
  check_cuda(cudaGraphInstantiate(&replay, graph, 0));
  check_cuda(cudaEventCreate(&start));
  check_cuda(cudaEventCreate(&end));
  check_cuda(cudaGraphLaunch(replay, stream));
  check_cuda(cudaEventRecord(start, stream));
  for (int i = 0; i < kReplayCount; ++i) check_cuda(cudaGraphLaunch(replay, stream));
  check_cuda(cudaEventRecord(end, stream));
  check_cuda(cudaEventSynchronize(end));
  float milliseconds;
  check_cuda(cudaEventElapsedTime(&milliseconds, start, end));
  check_cuda(cudaEventDestroy(start));
  check_cuda(cudaEventDestroy(end));
  check_cuda(cudaGraphExecDestroy(replay));
  check_cuda(cudaGraphDestroy(graph));
  check_cuda(cudaStreamDestroy(stream));
  return 1000.0 * milliseconds / (kReplayCount * copies.size());
}

void benchmark_kernel(const Linear& linear) {
  std::printf("%-56s", linear.name);
  for (long long tokens : {1, 16, 2048}) {
    std::printf("  %lld: %.1f us", tokens, measure_microseconds(linear, tokens));
  }
  std::printf("\n");
}

}  // namespace

int main(int argc, char** argv) try {
  const bool run_benchmark = argc == 3 && std::string(argv[2]) == "--benchmark";
  if (argc != 2 && !run_benchmark) {
    throw std::runtime_error("usage: omniquant_check DIRECTORY [--benchmark]");
  }
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, 0));
  std::printf("%s\n", properties.name);
  bool correct = true;
  for (const Linear& linear : linears()) {
    if (linear.tolerance > 0) {
      correct &= check_kernel(linear, argv[1]);
    } else if (run_benchmark) {
      benchmark_kernel(linear);
    }
  }
  return correct ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
