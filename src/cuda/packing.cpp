#include "cuda/packing.hpp"

#include <cstdint>

#include "cuda/forward_arguments.hpp"
#include "cuda/kernel_source.hpp"
#include "cuda/kernel_table.hpp"

namespace tileattn::cuda {
namespace {

struct CountingKey {
  int gpu;

  friend bool operator==(const CountingKey&, const CountingKey&) = default;
  [[nodiscard]] std::size_t hash() const { return gpu; }
};

}  // namespace

bool is_worth_counting(const Problem& problem) {
  constexpr std::int64_t kFewSequences = 512;
  return problem.packed() && problem.batch > kFewSequences;
}

void count_sequences(Problem& problem, const runtime::Gpu& gpu, void* stream) {
  if (!is_worth_counting(problem) || problem.workspace == nullptr) return;
  problem.used_sequences = static_cast<std::uint32_t*>(problem.workspace) + 1;
  const device::Raggedness arguments = forward_problem(problem).ragged;
  static KernelTable<CountingKey> kernels;
  kernels.find_or_load({gpu.index}, [&] { return runtime::Kernel(gpu, counting_source(), 32, 0); })
      .launch(1, &arguments, stream);
}

runtime::KernelSource counting_source() {
  return instantiate("tileattn_count_sequences", "count_sequences", "CountSequences");
}

}  // namespace tileattn::cuda
