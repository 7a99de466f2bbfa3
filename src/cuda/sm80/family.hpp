// The Ampere family: mma.sync and cp.async, on every GPU from compute capability 8.0 on.
#pragma once

#include "cuda/common/family.hpp"
#include "device/shared/ampere_backward_rules.hpp"

namespace tileattn::cuda::sm80 {

class AmpereFamily final : public TiledFamily {
 public:
  [[nodiscard]] Family name() const override { return Family::ampere; }

  // family.cpp
  [[nodiscard]] const char* obstacle(const ProblemShape& /*shape*/,
                                     const runtime::Gpu& /*gpu*/) const override {
    return nullptr;
  }
  void add_launches(Plan& plan, const runtime::Gpu& gpu) const override;
  [[nodiscard]] std::string broken_rule(const Config& config,
                                        const runtime::Gpu& gpu) const override;
  [[nodiscard]] Footprint footprint(const Config& config, device::Variant variant) const override;

  // heuristics.cpp
  [[nodiscard]] double cost(const ProblemShape& shape, const runtime::Gpu& gpu) const override;
  [[nodiscard]] Config default_config(const ProblemClass& kind,
                                      const runtime::Gpu& gpu) const override;
  [[nodiscard]] Config config_for(const ProblemShape& shape,
                                  const runtime::Gpu& gpu) const override;
  [[nodiscard]] bool reads_inputs(const ProblemShape& shape) const override {
    return !shape.features.sparse;
  }
  [[nodiscard]] ProblemClass class_for(const ProblemShape& shape) const override;
  [[nodiscard]] Config adapted(const Config& config, device::Variant features) const override;
  [[nodiscard]] std::vector<Config> space(Space space, DType dtype, int d_head) const override;
  [[nodiscard]] Space widest_space() const override { return Space::full; }
};

/// Throws if the GPU has too little shared memory for the problem's heads.
device::BackwardConfig backward_config(const ProblemShape& shape, device::ampere::Kept kept,
                                       const runtime::Gpu& gpu);

/// What each rung of the ladder adds to the one before it.
inline constexpr std::array<std::string_view, 7> kLadderLabels = {
    "async copies",  "swizzled tiles",    "eager loads", "fragment loads",
    "double buffer", "optimised softmax", "tuned config"};

}  // namespace tileattn::cuda::sm80
