// Allocating device memory, and reading it on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/gpu.hpp"

namespace tileattn::runtime {

/// Uninitialised bytes on one GPU, for callers that have no framework to allocate them. Transfers
/// are ordered with the default stream of the context that is current at the time.
class DeviceBuffer {
 public:
  DeviceBuffer(const Gpu& gpu, std::size_t size);
  DeviceBuffer(const DeviceBuffer&) = delete;
  DeviceBuffer& operator=(const DeviceBuffer&) = delete;
  ~DeviceBuffer();

  [[nodiscard]] std::uintptr_t address() const { return address_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  /// `offset` counts from the start of the buffer, within which the bytes must lie.
  void upload(std::span<const std::byte> source, std::size_t offset = 0);
  void download(std::span<std::byte> destination, std::size_t offset = 0) const;

  void fill(std::byte value);

 private:
  int gpu_index_;
  std::size_t size_;
  std::uintptr_t address_ = 0;
};

/// Waits for all work on the GPU, and throws if any of it failed.
void synchronize(const Gpu& gpu);

/// Waits for all that is queued. False, at once, if the stream is being captured in a graph.
[[nodiscard]] bool wait_for_stream(const Gpu& gpu, void* stream);

void read_back(const Gpu& gpu, const void* source, std::span<std::byte> destination);

}  // namespace tileattn::runtime
