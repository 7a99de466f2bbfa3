#include "cuda/hopper_forward.hpp"

#include <array>
#include <cstdint>

#include "core/text.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/forward_kernel.hpp"
#include "device/shared/swizzle.hpp"
#include "runtime/tensor_map.hpp"

namespace tileattn::cuda {
namespace {

constexpr std::int64_t kElementBytes = 2;
constexpr std::int64_t kStrideLimit = (std::int64_t{1} << 40) / kElementBytes;

struct Input {
  const Rows<const void>& rows;
  std::array<std::int64_t, 4> sizes;  // dim, seq, heads, batch

  [[nodiscard]] std::array<std::int64_t, 3> strides() const {
    return {rows.row_stride, rows.head_stride, rows.batch_stride};
  }
};

std::array<Input, 3> inputs_of(const Problem& problem) {
  return {{{problem.q, {problem.dim, problem.seq_q, problem.heads, problem.batch}},
           {problem.k, {problem.dim, problem.seq_k, problem.kv_heads, problem.batch}},
           {problem.v, {problem.dim_v, problem.seq_k, problem.kv_heads, problem.batch}}}};
}

runtime::BoxedTensor boxed(const Input& input, int d_head, int box_rows) {
  runtime::BoxedTensor tensor{
      .data = input.rows.data,
      .sizes = {},
      .strides = {},
      .box_columns = static_cast<std::uint32_t>(device::panel_columns(d_head)),
      .box_rows = static_cast<std::uint32_t>(box_rows)};
  for (int axis = 0; axis < 4; ++axis) tensor.sizes[axis + axis / 2] = input.sizes[axis];
  tensor.sizes[2] = 1;
  for (int axis = 0; axis < 3; ++axis) {
    // An axis of size 1 is never stepped along, but it still needs a stride that passes.
    const bool is_used = input.sizes[axis + 1] > 1;
    tensor.strides[axis + (axis > 0)] = (is_used ? input.strides()[axis] : input.sizes[0]) * kElementBytes;
  }
  tensor.strides[1] = tensor.strides[0];
  return tensor;
}

}  // namespace

bool suits_hopper(const Problem& problem) {
  for (const Input& input : inputs_of(problem)) {
    for (int axis = 0; axis < 3; ++axis) {
      const std::int64_t stride = input.strides()[axis];
      if (input.sizes[axis + 1] != 1 && (stride <= 0 || stride >= kStrideLimit)) return false;
    }
  }
  return problem.seq_k > 0;
}

void launch(const Problem& problem, const HopperConfig& config, const runtime::Card& card,
            void* stream) {
  if (!suits_hopper(problem)) {
    refuse(
        "the hopper family needs at least one key, and strides of q, k and v that are positive "
        "and below 2^39; make them contiguous, or leave the config to the library");
  }
  const runtime::Kernel& kernel = forward_kernel(problem, config, card);
  device::HopperForwardArguments arguments{};
  arguments.problem = forward_problem(problem);
  arguments.schedule = {static_cast<int>(problem.batch), static_cast<int>(problem.heads),
                        query_blocks(problem, config.B_r), problem.causal, card.sm_count};

  const auto [q, k, v] = inputs_of(problem);
  runtime::encode_tensor_map(&arguments.q, boxed(q, config.d_head, config.B_r), kernel);
  runtime::encode_tensor_map(&arguments.k, boxed(k, config.d_head, config.B_c), kernel);
  runtime::encode_tensor_map(&arguments.v, boxed(v, config.d_head, config.B_c), kernel);
  kernel.launch(arguments.schedule.workers(), &arguments, stream);
}

}  // namespace tileattn::cuda
