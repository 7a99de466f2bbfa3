// The decode family, for requests of a few queries: a split-KV kernel whose warps take equal,
// stream-K partitions of all keys, and a kernel that combines the splits.
#pragma once

#include <vector>

#include "cuda/common/family.hpp"
#include "device/shared/decode_arguments.hpp"

namespace tileattn::cuda::decode {

using device::DecodeConfig;
using device::DecodeSchedule;

/// It also takes longer requests, if their queries and heads fit two tiles.
inline constexpr int kMostQueries = 8;

class DecodeFamily final : public KernelFamily {
 public:
  [[nodiscard]] const char* obstacle(const ProblemShape& shape,
                                     const runtime::Gpu& gpu) const override;
  [[nodiscard]] double cost(const ProblemShape& shape, const runtime::Gpu& gpu) const override;
  [[nodiscard]] bool overrides_choice(const ProblemShape& shape) const override;
  [[nodiscard]] int takes_only_up_to(const ProblemShape& shape) const override;
  [[nodiscard]] bool gains_beside(double tiled_time, const ProblemShape& shape) const override;
  void add_launches(Plan& plan, const runtime::Gpu& gpu) const override;
};

// heuristics.cpp

/// That a request is expected to have.
std::int64_t most_tokens(const ProblemShape& shape);

/// With the largest tile that the call has a use for.
DecodeConfig config_for(const ProblemShape& shape);
/// That one and, if it leaves only a tile or two of single tokens, one whose tile is a warp's.
std::vector<DecodeConfig> configs_for(const ProblemShape& shape);

struct TimedSchedule {
  DecodeConfig config;
  DecodeSchedule schedule;
  double time;  ///< an estimate, in microseconds
};
TimedSchedule fastest_schedule(const ProblemShape& shape, const runtime::Gpu& gpu);

/// Of a work tile.
std::int64_t rows_in_use(const ProblemShape& shape, const DecodeConfig& config);
/// How many work tiles cover all heads of a token.
std::int64_t head_tiles(const ProblemShape& shape, const DecodeConfig& config);
/// And all tokens of a request.
std::int64_t token_tiles(const ProblemShape& shape, const DecodeConfig& config);
/// In an SM's shared memory, and how many of those a stream-K launch gives it.
int blocks_that_fit(const DecodeConfig& config, const runtime::Gpu& gpu);
int blocks_per_sm(const ProblemShape& shape, const DecodeConfig& config, const runtime::Gpu& gpu);

}  // namespace tileattn::cuda::decode
