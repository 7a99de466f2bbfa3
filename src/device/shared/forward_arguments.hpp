// What a forward kernel is told at its launch. Strides count bytes.
#pragma once

#include "device/shared/divisor.hpp"
#include "device/shared/dropout.hpp"
#include "device/shared/persistent_schedule.hpp"
#include "device/shared/saved.hpp"
#include "device/shared/schedule.hpp"
#include "device/shared/sequence.hpp"
#include "device/shared/tensor.hpp"
#include "device/shared/tensor_map.hpp"
#include "device/shared/types.hpp"

namespace tileattn::device {

/// An integer for each sample.
struct PerSample {
  const char* data;  ///< null if there are none
  i64 stride;
  bool is_64_bit;
};

/// A number for each head of each sample.
struct PerHead {
  const char* data;
  i64 sample_stride;
  i64 head_stride;
  bool is_fp32;  ///< or else like q
};

/// A bias or a mask.
struct PerScore {
  Tensor<const char> rows;
  i64 key_stride;
  bool in_pairs;  ///< an even key's entry and the next can be read as one
};

/// How the samples differ, unless the batch is dense.
struct Raggedness {
  int samples;
  char* used_samples;      ///< if not null, an earlier kernel has counted them into this int
  PerSample query_starts;  ///< one more than samples
  PerSample key_starts;
  PerSample key_ends;
  PerSample offsets;
  bool shares_offset;  ///< that of the whole, rather than each sample's default
  Reach reach;
};

/// The keys that are looked up at a time, where the pages allow it.
inline constexpr int kPageRun = 16;

/// Of a cache. Its lengths are the key_ends, and its tensors' samples are pages.
struct PageTable {
  const char* data = nullptr;  ///< null if each sample has the one page of its own number
  i64 sample_stride = 0;
  i64 entry_stride = 0;
  Divisor page_size{};
  int pages = 0;
  int most_decoded = 0;  ///< the forward kernels pass over a request with no more queries
  bool is_64_bit = false;
  bool has_whole_runs = false;
};

/// A score as the softmax gets it, times `unit`, is a logit.
struct Scaling {
  float before_cap;  ///< scale / softcap
  float before_bias;
  float unit;
  float unit_log2;  ///< unit * log2(e): the softmax works in base 2
};

/// What every family needs to know.
struct ForwardProblem {
  Tensor<char> out;
  Tensor<char> lse;  ///< data is null when it is not wanted
  Sequence whole;    ///< all rows of the tensors
  int dim;
  int dim_v;
  Divisor group;  ///< query heads per KV head
  Scaling scaling;
  Raggedness ragged;
  PerHead slopes, sinks;
  PerScore bias, mask;
  const char* seed;
  DropoutRate dropout;
  PageTable pages;
  Saved saved;
};

struct SpoilArguments {
  static constexpr int kThreads = 512;

  ForwardProblem problem;
  int heads;
};

struct AmpereForwardArguments {
  Tensor<const char> q, k, v;
  ForwardProblem problem;
  TileOrder order;
};

/// What the two blocks of a cluster differ in. Either way they read the same K and V.
enum class Twins { none, heads, blocks };

struct HopperForwardArguments {
  TensorMap q, k, v;
  ForwardProblem problem;

  // For a dense batch.
  PersistentSchedule schedule;
  Twins twins;
  int spare_rows;  ///< of a head's first tile, before its first query

  // For the others.
  TileOrder order;
  u32 tiles;
  u32 workers;
  u32* tiles_taken;  ///< beyond each block's first; if null, the tiles are dealt in turn
};

}  // namespace tileattn::device
