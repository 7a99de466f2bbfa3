#include "cuda/common/cost.hpp"

#include <algorithm>
#include <cmath>

#include "core/describe.hpp"
#include "device/shared/invariance.hpp"

namespace tileattn::cuda {
namespace {

using device::TileWork;

constexpr double kBytesPerMicrosecond = 3.05e6;
constexpr double kLaunch = 2.4;
constexpr double kCheckingPages = 3.5;
constexpr float kThirdWarpgroup = 0.5F;  // blocks, by which a tile of few registers starts later

/// Of a KV cache the shape tells only the capacity. So one likely batch has equal requests, and
/// in another a single request has most of the keys, unless the others would then be very short.
std::vector<Batch> likely_requests(const ProblemShape& shape, double count) {
  const auto queries = static_cast<double>(shape.seq_q);
  const auto keys = static_cast<double>(shape.seq_k);
  if (!shape.packed() || shape.max_seqlen_q) {
    const auto each = static_cast<double>(shape.longest_q());
    const double shorter = std::max({keys / (count + 4), std::min(0.4 * keys, 800.0), each});
    return {{{count, each, keys}}, {{1, each, keys}, {count - 1, each, shorter}}};
  }
  // A few queries for each request are likely draft tokens, and more are likely chunks of prefill
  // among decodes. Requests of fewer queries than these are the decode kernel's.
  constexpr double kMostDraftTokens = 32;
  constexpr double kChunk = 1024;
  const double fewest = shape.max_decode_queries + 1.0;
  const double prefill = std::max(queries - count + 1, fewest);
  const double each = queries / count <= kMostDraftTokens ? std::max(queries / count, fewest)
                                                          : std::min(prefill, kChunk);
  return {{{std::max(std::round(queries / each), 1.0), each, keys}}, {{1, prefill, keys}}};
}

std::vector<Batch> likely_batches(const ProblemShape& shape) {
  const auto count = static_cast<double>(std::max<std::int64_t>(shape.batch, 1));
  const auto queries = static_cast<double>(shape.seq_q);
  const auto keys = static_cast<double>(shape.seq_k);
  if (shape.features.paged) return likely_requests(shape, count);
  if (!shape.packed() || count == 1) return {{{count, queries, keys}}};
  const auto longest = [&](std::optional<std::int64_t> hint, double total) {
    return std::min(hint ? static_cast<double>(*hint) : 4 * total / count, total);
  };
  const Sequences first{1, longest(shape.max_seqlen_q, queries), longest(shape.max_seqlen_k, keys)};
  return {
      {first,
       {count - 1, (queries - first.queries) / (count - 1), (keys - first.keys) / (count - 1)}}};
}

}  // namespace

double expected_time(const ProblemShape& shape,
                     const std::function<double(const Batch&)>& time_of) {
  const std::vector<Batch> batches = likely_batches(shape);
  double product = 1;
  for (const Batch& batch : batches) product *= time_of(batch);
  return std::pow(product, 1 / static_cast<double>(batches.size()));
}

double memory_time(const ProblemShape& shape, std::int64_t more_bytes) {
  const std::int64_t element = size_of(shape.dtype);
  const std::int64_t of_query = ((shape.is_backward ? 2 : 1) * shape.dim + shape.dim_v) * element;
  const auto rows = static_cast<double>(shape.batch_axis() * shape.heads * shape.seq_q);
  const double of_queries =
      rows * static_cast<double>(of_query + more_bytes) / kBytesPerMicrosecond;
  if (shape.features.paged || shape.lookback) return of_queries;  // of unknown keys, or of a few
  const auto keys = static_cast<double>(shape.batch_axis() * shape.seq_k);
  return of_queries + (shape.is_backward ? 2 : 1) * keys * memory_time_of_key(shape);
}

double tiled_backward_time(const ProblemShape& shape) {
  constexpr double kLaunches = 6;
  constexpr double kKeyTile = 2.4;  // for an SM to load the keys and write their gradients
  constexpr double kStep = 1;       // for 64 queries of up to 64 columns, and as long for d_bias
  constexpr double kStepsOfSplit = 8;
  const auto blocks = [](std::int64_t rows, int size) {
    return std::max(std::ceil(static_cast<double>(rows) / size), 1.0);
  };
  const double key_blocks = static_cast<double>(shape.batch_axis()) * blocks(shape.seq_k, 128);
  const double key_tiles = std::max(key_blocks * static_cast<double>(shape.kv_heads), 1.0);
  const double steps = key_blocks * static_cast<double>(shape.heads) * blocks(shape.seq_q, 64) *
                       std::max(shape.d_head() / 64.0, 1.0);
  const double sms = std::min<double>(std::max(key_tiles, steps / kStepsOfSplit), kTypicalSms);
  return kLaunches +
         std::max((key_tiles * kKeyTile + steps * kStep) / sms,
                  memory_time(shape, prepared_bytes(shape))) +
         (shape.wants_d_bias ? steps * kStep / kTypicalSms : 0);
}

double memory_time_of_key(const ProblemShape& shape) {
  const auto bytes = shape.kv_heads * shape.key_bytes();
  return static_cast<double>(bytes) / kBytesPerMicrosecond;
}

double tiled_forward_time(const ProblemShape& shape, int sms) {
  const int size = shape.is_wide() ? 64 : 128;
  return overlapped(Tiling(shape, size, size).estimate(sms).time, memory_time(shape));
}

Tiling::Estimate Tiling::estimate(int sms, int slots) const {
  Estimate result{};
  const double launches =
      kLaunch + (shape_.features.paged && !shape_.features.sparse ? kCheckingPages : 0);
  const float size = split_size();
  result.time = expected_time(shape_, [&](const Batch& batch) {
    const TileWork work = work_of(batch);
    const auto with = [&](int index) {
      if (shape_.features.invariant) {
        return work.with_segments(index > 0, device::segment_blocks(keys_), static_cast<float>(sms),
                                  size);
      }
      return work.with(TileWork::candidate(index), static_cast<float>(sms), size,
                       static_cast<float>(slots));
    };
    device::Splitting best = with(0);
    const bool can_split = slots > 0 && work.longest > TileWork::kFewestSplitBlocks;
    for (int index = 1; index < TileWork::kCandidates && can_split; ++index) {
      const device::Splitting other = with(index);
      if (other.slots > static_cast<float>(slots)) break;
      if (other.time < best.time) best = other;
    }
    result.slots = std::max(result.slots, static_cast<int>(std::ceil(best.slots)));
    if (result.split_blocks == 0) {
      result.split_blocks = best.blocks;
      result.is_even = work.is_even();
    }
    const float rounds = std::ceil(work.tiles / static_cast<float>(sms));
    result.rounds = std::max<double>(result.rounds, rounds);
    const bool is_cramped = shape_.d_head() > 64 || heads_ > 1 || slots > 0;
    if (rows_ > 128 && is_cramped) best.time += kThirdWarpgroup * rounds;
    return launches + best.time * block_time();
  });
  return result;
}

double Tiling::total_time() const {
  return block_time() *
         expected_time(shape_, [&](const Batch& batch) { return work_of(batch).total_time(); });
}

// The score function takes a warp's rows for one head's.
int Tiling::queries() const {
  if (shape_.features.sparse) return 1;
  const int step = shape_.features.scores_differ_by_head() ? 16 : 1;
  const int most = rows_ / heads_ / step * step;
  // The KV splits of a wide head are large, and so had better have no rows between their own.
  if (!shape_.is_wide()) return most;
  return static_cast<int>(std::min<std::int64_t>(
      device::round_up<std::int64_t>(std::max<std::int64_t>(shape_.longest_q(), 1), step), most));
}

float Tiling::key_memory() const {
  return static_cast<float>(memory_time_of_key(shape_) / block_time());
}

float Tiling::split_size() const {
  constexpr double kFullBlock = 1.35;  // of 128 columns
  const auto rows = std::clamp<std::int64_t>(shape_.longest_q(), 1, queries()) *
                    std::min<std::int64_t>(shape_.group(), heads_);
  return static_cast<float>(static_cast<double>(rows * shape_.dim_v) / (128 * 128) * kFullBlock /
                            block_time());
}

/// A score costs a step of a GEMM for each column of K and V, and its softmax, of which a third
/// warpgroup hides more.
double Tiling::block_time() const {
  constexpr double kCopyingRows = 1.2;
  constexpr double kCopiedKey = 10.5e-3;  // for the warps that copy rows, however narrow
  constexpr double kWidenedElement = 70e-6;
  constexpr double kUnalignedKey = 9.5e-3;  // for TMA, if rows do not begin with a sector
  if (shape_.is_wide()) return wide_block_time();
  const int columns = shape_.d_head() + device::value_width(shape_.d_head(), shape_.variant());
  const double of_gemms = 0.1e-6 * static_cast<double>(columns * size_of(shape_.q_dtype()));
  const double of_score =
      rows_ > 128 ? std::max(of_gemms + 25e-6, 43e-6) : std::max(of_gemms + 32e-6, 50e-6);
  const double of_key = rows_ * of_score;
  if (shape_.widened_keys() > 0) return keys_ * of_key;
  if (shape_.features.fp8 == device::Fp8::kv)
    return keys_ * std::max(of_key * kCopyingRows, kWidenedElement * columns);
  if (shape_.needs_row_copies()) return keys_ * std::max(of_key * kCopyingRows, kCopiedKey);
  return keys_ * std::max(of_key, shape_.dim % 16 == 0 ? 0 : kUnalignedKey);
}

/// Its softmax is hidden, but its 64 rows ask much of the L2 unless a cluster shares their keys.
double Tiling::wide_block_time() const {
  constexpr double kOfColumn = 1.25e-3;
  constexpr double kBytesPerSm = 44e3;
  const bool is_shared = heads_ == 1 && !shape_.ragged() && !shape_.needs_row_copies();
  const double loads = static_cast<double>(keys_ * shape_.key_bytes()) / kBytesPerSm;
  return std::max(kOfColumn * (shape_.d_head() + device::kLargestValueDim), is_shared ? 0 : loads);
}

TileWork Tiling::work_of(const Batch& batch) const {
  const auto head_tiles =
      static_cast<double>(shape_.kv_heads * device::ceil_div<std::int64_t>(shape_.group(), heads_));
  const bool is_banded = shape_.features.causal && shape_.lookback;
  const double band =
      is_banded ? static_cast<double>(*shape_.lookback + shape_.lookahead) : HUGE_VAL;
  const auto top_k = static_cast<double>(shape_.top_k);
  const auto blocks_of = [&](double keys) {
    return std::ceil(
        std::max(shape_.features.sparse ? top_k : std::min(keys, band + queries()), 1.0) / keys_);
  };
  TileWork work{};
  work.is_one_sequence = shape_.batch == 1;
  for (const auto [count, rows, keys] : batch) {
    if (count == 0) continue;
    // Sequences of mixed lengths waste half a tile each.
    const double per_head = shape_.packed() && count > 1 && queries() > 1
                                ? std::max(rows / queries() + 0.5, 1.0)
                                : std::ceil(rows / queries());
    const double tiles = count * head_tiles * per_head;
    const double longest = blocks_of(keys);
    const double shortest =
        shape_.features.causal ? blocks_of(keys - std::max(rows - queries(), 0.0)) : longest;
    work.tiles += static_cast<float>(tiles);
    work.blocks += static_cast<float>(tiles * (longest + shortest) / 2);
    work.padded_blocks += static_cast<float>(tiles * longest);
    work.longest = std::max(work.longest, static_cast<int>(longest));
    const double read = std::min(keys, shape_.features.sparse ? rows * top_k : band + rows);
    work.memory += static_cast<float>(count * read) * key_memory();
  }
  return work;
}

}  // namespace tileattn::cuda
