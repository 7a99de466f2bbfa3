#include "runtime/readback.hpp"

#include "runtime/context.hpp"
#include "runtime/stream.hpp"

namespace tileattn::runtime {
namespace {

struct ReadbackDriver {
  const SharedLibrary& library;

  TILEATTN_IMPORT(cuStreamSynchronize);
  TILEATTN_IMPORT(cuMemcpyDtoH);
};

}  // namespace

bool wait_for_stream(const Gpu& gpu, void* stream) {
  const ContextScope current(context_of(gpu.index, stream));
  if (is_recording(stream)) return false;
  driver().check(imported<ReadbackDriver>().cuStreamSynchronize(static_cast<CUstream>(stream)),
                 "finish the stream's work");
  return true;
}

void read_back(const Gpu& gpu, const void* source, std::span<std::byte> destination) {
  const ContextScope current(context_of(gpu.index));
  const auto address = reinterpret_cast<CUdeviceptr>(source);
  driver().check(
      imported<ReadbackDriver>().cuMemcpyDtoH(destination.data(), address, destination.size()),
      "copy from the GPU");
}

}  // namespace tileattn::runtime
