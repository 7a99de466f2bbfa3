#include "cuda/common/partial_sums.hpp"

#include <utility>

#include "core/describe.hpp"

namespace tileattn::cuda {
namespace {

constexpr KernelTemplate kSumPartials{"sum_partials", "common/sum_partials.cuh",
                                      "SumPartials<$config>"};

/// Fewer entries for each block leave each thread fewer terms. But a warp then no longer reads
/// whole lines, so that is done only to fill the GPU.
int entries_per_block(std::int64_t entries, std::int64_t terms, int sm_count) {
  constexpr int kThreads = device::SumPartialsArguments::kThreads;
  constexpr int kLoadsInFlight = 8;
  int width = kThreads;
  while (width > 1 && terms > std::int64_t{kLoadsInFlight} * (kThreads / width) &&
         (width > 32 || entries < std::int64_t{width} * sm_count)) {
    width /= 2;
  }
  return width;
}

}  // namespace

// The summed axes lie outermost, so that the final sum sees a matrix of terms by entries.
PartialSums::PartialSums(Gradient gradient, const std::array<std::int64_t, 4>& sizes,
                         const std::array<bool, 4>& is_summed)
    : gradient_(gradient) {
  for (const bool places_terms : {false, true}) {
    for (int axis = 3; axis >= 0; --axis) {
      if (is_summed[axis] != places_terms) continue;
      extents_[axis] = places_terms ? 1 : sizes[axis];
      strides_[axis] = terms_ * entries_ * device::kFloatBytes;
      (places_terms ? terms_ : entries_) *= sizes[axis];
    }
  }
}

device::BroadcastGradient PartialSums::gradient_of(const Call& call) const {
  const SummedGradient& gradient = call.backward().*gradient_;
  const std::int64_t size = size_of(gradient.dtype);
  return {{static_cast<char*>(gradient.data), gradient.batch_stride * size,
           gradient.head_stride * size, gradient.row_stride * size},
          gradient.key_stride * size,
          gradient.dtype == DType::fp32};
}

device::BroadcastGradient PartialSums::target(const Call& call, char* memory) const {
  if (bytes() == 0) return gradient_of(call);
  return {{memory, strides_[0], strides_[1], strides_[2]}, strides_[3], true};
}

void PartialSums::add_final_sum(Plan& plan, int sm_count, Memory memory) const {
  using Arguments = device::SumPartialsArguments;
  if (bytes() == 0) return;
  const auto extent = [&](int axis) { return device::Divisor(static_cast<int>(extents_[axis])); };
  const Arguments sizes{
      .terms = terms_,
      .entries = static_cast<int>(entries_),
      .block_entries = device::Divisor(entries_per_block(entries_, terms_, sm_count)),
      .heads = extent(1),
      .queries = extent(2),
      .keys = extent(3)};
  const KernelSpec spec{.kind = &kSumPartials,
                        .dtype = plan.shape.dtype,
                        .threads = Arguments::kThreads,
                        .shared_bytes = Arguments::kSharedBytes,
                        .needs_l1 = true};
  plan.launches.push_back({spec, [sums = *this, sizes, memory = std::move(memory)](
                                     const runtime::Kernel& kernel, const Call& call) {
                             Arguments arguments = sizes;
                             arguments.partials = memory(call);
                             arguments.gradient = sums.gradient_of(call);
                             kernel.launch(
                                 device::ceil_div(sizes.entries, sizes.block_entries.value()),
                                 &arguments, call.stream);
                           }});
}

}  // namespace tileattn::cuda
