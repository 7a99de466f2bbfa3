// Causal attention in fp16 on a GPU, on the caller's own memory and stream.
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <vector>

#include <tileattn/tileattn.hpp>

namespace {

constexpr int kSeq = 256;
constexpr int kDim = 64;
constexpr std::size_t kElements = kSeq * kDim;
constexpr std::size_t kBytes = kElements * sizeof(__half);

using DeviceMemory = std::unique_ptr<void, decltype(&cudaFree)>;

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

DeviceMemory upload(const std::vector<__half>& values, cudaStream_t stream) {
  void* address = nullptr;
  check(cudaMalloc(&address, kBytes));
  DeviceMemory memory(address, cudaFree);
  check(cudaMemcpyAsync(address, values.data(), kBytes, cudaMemcpyHostToDevice, stream));
  return memory;
}

/// The shape is (batch, seq, heads, dim).
tileattn::View view_of(const DeviceMemory& memory) {
  return tileattn::View::contiguous(memory.get(), tileattn::DType::fp16, {1, kSeq, 1, kDim},
                                    tileattn::Device::cuda(0));
}

}  // namespace

int main() {
  if (int gpus = 0; cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
    std::cout << "skipped: needs a GPU\n";
    return EXIT_SUCCESS;
  }

  // All scores are equal and value j is j, so query i averages 0, 1, ..., i, which is i / 2.
  const std::vector<__half> ones(kElements, __float2half(1));
  std::vector<__half> positions;
  for (int j = 0; j < kSeq; ++j) positions.insert(positions.end(), kDim, __float2half(j));

  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  const DeviceMemory q = upload(ones, stream);
  const DeviceMemory k = upload(ones, stream);
  const DeviceMemory v = upload(positions, stream);
  const DeviceMemory out = upload(ones, stream);

  tileattn::attention(view_of(q), view_of(k), view_of(v), view_of(out),
                      {.causal = true, .stream = stream});

  std::vector<__half> result(kElements);
  check(cudaMemcpyAsync(result.data(), out.get(), kBytes, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaStreamDestroy(stream));

  std::size_t right = 0;
  for (int i = 0; i < kSeq; ++i) {
    for (int d = 0; d < kDim; ++d) {
      right += std::abs(__half2float(result[i * kDim + d]) - 0.5F * i) < 0.1F;
    }
  }
  std::cout << right << " of " << kElements << " outputs are right\n";
  return right == kElements ? EXIT_SUCCESS : EXIT_FAILURE;
}
