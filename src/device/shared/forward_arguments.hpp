// What a forward kernel is told at its launch. Strides count bytes.
#pragma once

#include "device/shared/dropout.hpp"
#include "device/shared/folding.hpp"
#include "device/shared/saved.hpp"
#include "device/shared/scalars.hpp"
#include "device/shared/sequence.hpp"
#include "device/shared/tensor.hpp"
#include "device/shared/tile_scheduler.hpp"

namespace tileattn::device {

/// An integer for each sequence.
struct PerSequence {
  const char* data;  ///< null if there are none
  i64 stride;
  bool is_64_bit;
};

/// A number for each head of each sequence.
struct PerHead {
  const char* data;
  i64 batch_stride;
  i64 head_stride;
  bool is_fp32;  ///< or else like q
};

/// Of an e4m3 tensor: a float for each KV head of each sequence, or else one `number`.
struct Scale {
  const char* data;
  i64 batch_stride;
  i64 head_stride;
  float number;
};

struct Scales {
  Scale q, k, v;
  bool join_unit;  ///< no factor meets the scores before the softmax's
};

/// A bias or a mask.
struct PerScore {
  Tensor<const char> rows;
  i64 key_stride;
  bool in_pairs;  ///< an even key's entry and the next can be read as one
};

/// How the sequences differ, unless the batch is dense.
struct Raggedness {
  int batch_size;
  char* used_sequences;      ///< if not null, an earlier kernel has counted them into this int
  PerSequence query_starts;  ///< one more than sequences
  PerSequence key_starts;    ///< likewise if the keys are packed
  PerSequence key_ends;
  PerSequence offsets;
  bool shares_offset;  ///< that of the whole, rather than each sequence's default
  Reach reach;
};

/// The keys that are looked up at a time, where the pages allow it.
inline constexpr int kPageRun = 16;

/// Of a cache. Its lengths are the key_ends, and its tensors' batch axis counts pages.
struct PageTable {
  const char* data = nullptr;  ///< null if each sequence has the one page of its own number
  i64 batch_stride = 0;
  i64 entry_stride = 0;
  Divisor page_size{};
  int pages = 0;
  int most_decoded = 0;  ///< the forward kernels pass over a request with no more queries
  bool is_64_bit = false;
  bool has_whole_runs = false;
};

/// For each query, the keys that it may see.
struct KeyIndices {
  const char* data;
  i64 batch_stride;
  i64 row_stride;
  i64 entry_stride;
  int count;
  bool is_64_bit;
};

/// What every family needs to know.
struct ForwardProblem {
  Tensor<char> out;
  Tensor<char> lse;  ///< data is null when it is not wanted
  Sequence whole;    ///< all rows of the tensors
  int dim;
  int dim_v;
  Divisor group;  ///< query heads per KV head
  Scalars scalars;
  Raggedness ragged;
  PerHead slopes, sinks;
  PerScore bias, mask;
  const char* seed;
  DropoutRate dropout;
  PageTable pages;
  Saved saved;
  Scales scales;
  KeyIndices key_indices;
  Tensor<char> max_scores;
};

/// The thread blocks that look for bad requests after a forward kernel. They are so many that each
/// makes about one round of loads, since they seldom get an SM before that kernel ends.
struct PageCheck {
  static constexpr int kThreads = 128;
  static constexpr int kLoadsAtOnce = 4;

  int blocks;
  Divisor request_blocks;
  int heads;
};

struct SpoilArguments {
  ForwardProblem problem;
  PageCheck check;
};

/// The e4m3 keys of a sequence that have been widened into the pool.
struct WideRange {
  Range keys;
  int shift;  ///< from a key to its row there
  int filler = 0;
};

/// A row of the pool has a key and then its value, for each KV head.
struct WidenArguments {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kKeys = 16;

  Tensor<const char> k = {}, v = {};
  char* ranges = nullptr;
  char* pool = nullptr;
  ForwardProblem problem = {};
  int rows;
  int fewest_queries;  ///< of a sequence whose keys it takes
  int blocks;
  Divisor block_keys;  ///< of the forward kernel
  Divisor key_chunks;  ///< of a key and its value, in all heads
  Divisor head_chunks;
};

struct AmpereForwardArguments {
  Tensor<const char> q, k, v;
  ForwardProblem problem;
  TileOrder order;
};

/// What the two blocks of a cluster differ in. Either way they read the same K and V.
enum class Multicast { none, heads, blocks };

struct CombineTilesArguments {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kSlotWarps = 16;

  ForwardProblem problem;
  Folding folding;
  int slots_at_once;
};

struct ScatteredRows {
  [[nodiscard]] constexpr i64 offset(int number) const {
    return static_cast<i64>(u64{static_cast<u32>(number)} * unit);
  }

  const char* data;
  i64 head_stride;
  u32 unit;  ///< the bytes from one number to the next
};

/// A cache whose rows have numbers of 31 bits, the same in K and V.
struct ScatteredCache {
  [[nodiscard]] constexpr int number_of(int page, int row) const {
    return page * page_step + row * row_step;
  }

  ScatteredRows k, v;
  int page_step;
  int row_step;
};

struct HopperForwardArguments {
  TensorMap q, k, v, out;
  ForwardProblem problem;

  // For a dense batch.
  PersistentScheduler schedule;
  Multicast multicast;
  int spare_rows;    ///< of a head's first tile, before its first query
  bool has_out_map;  ///< otherwise plain stores write the output

  // For the others.
  TileOrder order;
  u32 tiles;
  u32 workers;
  u32* tiles_taken;
  Folding folding;
  ScatteredCache scattered;  ///< in place of the maps, if the variant is scattered
  const char* wide_ranges;   ///< if not null, the maps of K and V describe the pool that they index
  int prefetched_parts;      ///< of each request, before the tiles are known; or 0
  bool reads_keys_once;
  int page_run;  ///< the keys of a box of a cache
};

}  // namespace tileattn::device
