// The Hopper family: warp-specialised, persistent kernels of wgmma and TMA.
#pragma once

#include "cuda/common/family.hpp"
#include "device/shared/backward_arguments.hpp"

namespace tileattn::cuda::sm90 {

class HopperFamily final : public TiledFamily {
 public:
  [[nodiscard]] Family name() const override { return Family::hopper; }

  // family.cpp
  [[nodiscard]] const char* obstacle(const ProblemShape& shape,
                                     const runtime::Gpu& gpu) const override;
  [[nodiscard]] bool reads_inputs(const ProblemShape& shape) const override;
  void add_launches(Plan& plan, const runtime::Gpu& gpu) const override;
  [[nodiscard]] std::string broken_rule(const Config& config,
                                        const runtime::Gpu& gpu) const override;
  [[nodiscard]] Footprint footprint(const Config& config, device::Variant variant) const override;
  [[nodiscard]] std::vector<KernelSpec> alternatives(const Plan& plan,
                                                     const runtime::Gpu& gpu) const override;

  // heuristics.cpp
  [[nodiscard]] double cost(const ProblemShape& shape, const runtime::Gpu& gpu) const override;
  [[nodiscard]] Config default_config(const ProblemClass& kind,
                                      const runtime::Gpu& gpu) const override;
  [[nodiscard]] Config config_for(const ProblemShape& shape,
                                  const runtime::Gpu& gpu) const override;
  [[nodiscard]] Config adapted(const Config& config, device::Variant features) const override;
  [[nodiscard]] bool suits_decodes(const ProblemShape& shape,
                                   const runtime::Gpu& gpu) const override;
  [[nodiscard]] std::vector<Config> space(Space space, DType dtype, int d_head) const override;
  [[nodiscard]] Space widest_space() const override { return Space::hopper; }
};

/// GQA folding and split-KV in the forward pass.
struct FoldedTiles {
  Config config;
  int heads;         ///< of a group, in one tile
  int queries;       ///< of each of them
  int slots;         ///< for KV splits, or 0
  int split_blocks;  ///< 0 if only the GPU knows the lengths
  float key_memory;
  float split_size;
};

struct ForwardTiles {
  double time = 0;                                   ///< an estimate, in microseconds
  std::optional<FoldedTiles> folded = std::nullopt;  ///< unless plain tiles are about as fast
};

/// That of three warpgroups, for head dims up to 128.
HopperConfig tallest_config(DType dtype, int d_head);

/// The config itself, or one whose blocks are as narrow as those of the call's block_mask.
HopperConfig for_lists(HopperConfig config, const ProblemShape& shape);

/// The usual config, and that of three warpgroups if there is one.
std::vector<HopperConfig> folded_configs(const HopperFamily& family, const ProblemShape& shape,
                                         const runtime::Gpu& gpu);

ForwardTiles choose_tiles(const HopperFamily& family, const ProblemShape& shape,
                          const runtime::Gpu& gpu);

/// For the static schedule of a dense forward pass with so many tiles.
device::Pairing choose_pairing(const ProblemShape& shape, int tiles, const runtime::Gpu& gpu);

/// Of the backward kernel that makes all three gradients, and of the two that wider heads need.
device::BackwardConfig fused_config(const ProblemShape& shape);
device::BackwardConfig keys_config(const ProblemShape& shape);
device::BackwardConfig queries_config(const ProblemShape& shape);

void add_backward_launches(Plan& plan, const runtime::Gpu& gpu);

/// Where the widened keys lie in the workspace, and their WideRanges.
struct WidePool {
  std::int64_t ranges_at = 0;
  std::int64_t keys_at = 0;
  int rows = 0;
};

/// For the plan's config, if that may pay. Otherwise the pool has no rows.
WidePool add_widening(Plan& plan, const runtime::Gpu& gpu);

/// Describes a call's tensors to TMA, for tiles that are `d_head` wide.
struct TensorMaps {
  const Call& call;
  int d_head;
  bool is_ragged;  ///< the kernel finds each sequence's rows itself

  /// For a tensor with the rows and heads of q.
  void like_q(device::TensorMap& map, const Rows<const void>& rows, std::int64_t dim, int box_rows,
              int box_heads = 1) const;

  void like_out(device::TensorMap& map, const Rows<const void>& rows, int box_rows) const;

  /// A map cannot be empty. Without visible keys q stands in, and must be masked whole.
  void like_k(device::TensorMap& map, const Rows<const void>& rows, std::int64_t dim,
              int box_rows) const;

  /// For so many columns of each head in the pool, from `first_column` on.
  void of_pool(device::TensorMap& map, const WidePool& pool, std::int64_t first_column,
               std::int64_t dim, int box_rows) const;
};

}  // namespace tileattn::cuda::sm90
