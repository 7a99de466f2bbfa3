#include "tileattn/config_space.hpp"

#include "core/describe.hpp"
#include "cuda/families.hpp"
#include "device/shared/variant.hpp"
#include "util/text.hpp"

namespace tileattn {

std::vector<Config> configs(Space space, std::optional<DType> dtype, int d_head) {
  std::vector dtypes{dtype.value_or(DType::fp16)};
  if (!dtype && space != Space::ladder) dtypes.push_back(DType::bf16);

  std::vector<Config> found;
  for (const DType one : dtypes) {
    if (const char* rule =
            device::broken_input_rule(HopperConfig{one, d_head}, /*takes_fp8=*/true)) {
      refuse("there are no configs of dtype ", one, " and d_head ", d_head, ": ", rule);
    }
    for (const cuda::TiledFamily* family : cuda::tiled_families()) {
      const std::vector<Config> of_family = family->space(space, one, d_head);
      found.insert(found.end(), of_family.begin(), of_family.end());
    }
  }
  if (found.empty() && dtype == DType::e4m3)
    refuse("only the hopper space has configs of dtype e4m3, at d_head 64, 128, 192 and 256");
  return found;
}

}  // namespace tileattn
