#include "core/scales.hpp"

#include <limits>
#include <optional>
#include <variant>

#include "core/describe.hpp"
#include "core/views.hpp"

namespace tileattn {
namespace {

constexpr std::string_view kScaleRule = ", but a scale must be 0 or more, and finite in fp32";

bool is_valid_scale(double scale) {
  return scale >= 0 && scale <= std::numeric_limits<float>::max();
}

Strided checked_scale_tensor(Argument name, const ConstView& view, const Scaled& scaled) {
  check_well_formed(name, view);
  check_same_device(name, view, scaled.device, scaled.name);
  check_dtype(name, view, DType::fp32);
  require_aligned(name, view);
  Strided tensor{.data = view.empty() ? nullptr : view.data};
  const int rank = view.shape.rank();
  const auto stride_for = [&](int axis, std::optional<std::int64_t> size) -> std::int64_t {
    if (rank <= 2 && (axis < 0 || view.shape[axis] == 1)) return 0;
    if (rank <= 2 && view.shape[axis] == size) return stride_of(view, axis);
    refuse(name, " has shape ", view.shape, ", but it must broadcast to ",
           scaled.batch ? concat("(batch, kv_heads) = ", Axes{*scaled.batch, scaled.kv_heads})
                        : concat("(kv_heads,) = ", Axes{scaled.kv_heads},
                                 ", because tokens with slots have no batch"));
  };
  tensor.batch_stride = stride_for(rank - 2, scaled.batch);
  tensor.head_stride = stride_for(rank - 1, scaled.kv_heads);
  return tensor;
}

}  // namespace

Scale checked_fp8_scale(Argument name, const Fp8Scale& scale, const Scaled& scaled) {
  if (std::holds_alternative<std::monostate>(scale)) return {};
  if (scaled.dtype != DType::e4m3) {
    refuse(name, " is given, but ", scaled.name, " has dtype ", scaled.dtype,
           "; only an e4m3 tensor takes a scale");
  }
  if (const auto* view = std::get_if<ConstView>(&scale)) {
    return {.tensor = checked_scale_tensor(name, *view, scaled)};
  }
  const double number = std::get<double>(scale);
  if (!is_valid_scale(number)) refuse(name, " is ", number, kScaleRule);
  return {.number = static_cast<float>(number)};
}

void check_scale_entries(Argument name, const Scale& scale, std::int64_t sequence,
                         std::int64_t kv_heads) {
  const Strided& tensor = scale.tensor;
  if (!tensor) return;
  const float* entries = static_cast<const float*>(tensor.data) + sequence * tensor.batch_stride;
  for (std::int64_t head = 0; head < kv_heads; ++head) {
    const float entry = entries[head * tensor.head_stride];
    if (!is_valid_scale(entry)) {
      refuse(name, " is ", entry, " for sequence ", sequence, " and KV head ", head, kScaleRule);
    }
  }
}

}  // namespace tileattn
