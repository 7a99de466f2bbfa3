// The estimates of time that the families share. They are in microseconds on an H100, whatever the
// GPU, since they are only compared.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "core/describe.hpp"
#include "cuda/common/problem_shape.hpp"
#include "device/shared/folding.hpp"

namespace tileattn::cuda {

/// Sequences that are alike.
struct Sequences {
  double count;
  double queries;
  double keys;
};
using Batch = std::vector<Sequences>;

/// The geometric mean of time_of(batch) over what the lengths of such a call are likely to be.
double expected_time(const ProblemShape& shape, const std::function<double(const Batch&)>& time_of);

/// A backward pass has one workspace for any part of the GPU, so its costs are for so many SMs.
inline constexpr int kTypicalSms = 132;

/// To read the call's tensors and write its results once, and to move `more_bytes` for each query.
double memory_time(const ProblemShape& shape, std::int64_t more_bytes = 0);

/// Arithmetic and memory overlap, but not wholly where they take about equally long.
inline double overlapped(double arithmetic, double memory) {
  return std::max(arithmetic, memory) + 0.1 * std::min(arithmetic, memory);
}

/// What the kernel that prepares a backward pass reads for each query: O, dO and the residual.
inline std::int64_t prepared_bytes(const ProblemShape& shape) {
  return shape.dim_v * (2 * size_of(shape.dtype) + 1);
}

/// Of a tiled family's backward pass, at the speed of the Hopper family.
double tiled_backward_time(const ProblemShape& shape);

/// To read one key and its value, in all KV heads.
double memory_time_of_key(const ProblemShape& shape);

/// Of a forward pass in plain tiles of the usual size, at the speed of the Hopper family.
double tiled_forward_time(const ProblemShape& shape, int sms);

/// One way to cut a forward pass into tiles, at the speed of the Hopper family.
class Tiling {
 public:
  struct Estimate {
    double time;
    double rounds;     ///< of tiles on each SM
    int slots;         ///< the most that a likely batch uses for its KV splits
    int split_blocks;  ///< of the first such batch
    bool is_even;      ///< the tiles of that batch are about equally long
  };

  /// A tile's `rows` divide among so many `heads` of a group, and walk so many `keys` at a time.
  Tiling(const ProblemShape& shape, int rows, int keys, int heads = 1)
      : shape_(shape), rows_(rows), keys_(keys), heads_(heads) {}

  /// With the best number of KV splits that fits so many slots.
  [[nodiscard]] Estimate estimate(int sms, int slots = 0) const;

  /// Of all tiles together, as if they never left an SM idle.
  [[nodiscard]] double total_time() const;

  // As in a Folding.
  [[nodiscard]] int heads() const { return heads_; }
  [[nodiscard]] int queries() const;
  [[nodiscard]] float key_memory() const;
  [[nodiscard]] float split_size() const;

 private:
  [[nodiscard]] double block_time() const;
  [[nodiscard]] double wide_block_time() const;
  [[nodiscard]] device::TileWork work_of(const Batch& batch) const;

  const ProblemShape& shape_;
  int rows_;
  int keys_;
  int heads_;
};

}  // namespace tileattn::cuda
