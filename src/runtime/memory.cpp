#include "runtime/memory.hpp"

#include "runtime/context.hpp"
#include "runtime/stream.hpp"
#include "util/text.hpp"

namespace tileattn::runtime {
namespace {

struct MemoryDriver {
  const SharedLibrary& library;

  TILEATTN_IMPORT(cuCtxSynchronize);
  TILEATTN_IMPORT(cuStreamSynchronize);
  TILEATTN_IMPORT(cuMemAlloc);
  TILEATTN_IMPORT(cuMemFree);
  TILEATTN_IMPORT(cuMemsetD8);
  TILEATTN_IMPORT(cuMemcpyHtoD);
  TILEATTN_IMPORT(cuMemcpyDtoH);
};

/// Calls one driver function in the context of the default stream of that GPU.
template <class Function, class... Arguments>
CUresult call_on(int gpu_index, Function function, Arguments... arguments) {
  const ContextScope current(context_of(gpu_index));
  return (imported<MemoryDriver>().*function)(arguments...);
}

void copy_to_host(int gpu_index, CUdeviceptr from, std::span<std::byte> to) {
  if (to.empty()) return;
  driver().check(call_on(gpu_index, &MemoryDriver::cuMemcpyDtoH, to.data(), from, to.size()),
                 "copy from the GPU");
}

CUdeviceptr address_within(const DeviceBuffer& buffer, std::size_t offset, std::size_t size) {
  if (offset > buffer.size() || size > buffer.size() - offset) {
    refuse(size, " bytes at offset ", offset, " do not lie in a buffer of ", buffer.size());
  }
  return buffer.address() + offset;
}

}  // namespace

DeviceBuffer::DeviceBuffer(const Gpu& gpu, std::size_t size) : gpu_index_(gpu.index), size_(size) {
  if (size == 0) return;
  CUdeviceptr address = 0;
  driver().check(call_on(gpu_index_, &MemoryDriver::cuMemAlloc, &address, size), "allocate ", size,
                 " bytes on GPU ", gpu.index);
  address_ = address;
}

DeviceBuffer::~DeviceBuffer() {
  if (size_ == 0) return;
  try {
    // A queued kernel may still use the bytes.
    call_on(gpu_index_, &MemoryDriver::cuCtxSynchronize);
    call_on(gpu_index_, &MemoryDriver::cuMemFree, address_);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost context has no memory to free
  }
}

void DeviceBuffer::upload(std::span<const std::byte> source, std::size_t offset) {
  const CUdeviceptr to = address_within(*this, offset, source.size());
  if (source.empty()) return;
  driver().check(call_on(gpu_index_, &MemoryDriver::cuMemcpyHtoD, to, source.data(), source.size()),
                 "copy to the GPU");
}

void DeviceBuffer::download(std::span<std::byte> destination, std::size_t offset) const {
  copy_to_host(gpu_index_, address_within(*this, offset, destination.size()), destination);
}

void DeviceBuffer::fill(std::byte value) {
  if (size_ == 0) return;
  driver().check(call_on(gpu_index_, &MemoryDriver::cuMemsetD8, address_,
                         std::to_integer<unsigned char>(value), size_),
                 "fill memory on the GPU");
}

void synchronize(const Gpu& gpu) {
  driver().check(call_on(gpu.index, &MemoryDriver::cuCtxSynchronize), "finish the work on GPU ",
                 gpu.index);
}

bool wait_for_stream(const Gpu& gpu, void* stream) {
  const ContextScope current(context_of(gpu.index, stream));
  if (is_recording(stream)) return false;
  driver().check(imported<MemoryDriver>().cuStreamSynchronize(static_cast<CUstream>(stream)),
                 "finish the stream's work");
  return true;
}

void read_back(const Gpu& gpu, const void* source, std::span<std::byte> destination) {
  copy_to_host(gpu.index, reinterpret_cast<CUdeviceptr>(source), destination);
}

}  // namespace tileattn::runtime
