#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.hpp"
#include "core/requests.hpp"

namespace tileattn::cpu {

/// A batch entry or a packed sequence, with all that its offset tensors say read and clamped.
/// Its queries and keys count from its own first ones.
struct Sample {
  std::int64_t batch;        ///< its index along the batch axes
  std::int64_t first_query;  ///< the row of q that holds query 0
  std::int64_t first_key;    ///< the row of k and v that holds key 0
  std::int64_t queries;
  std::int64_t key_rows;
  Span keys;  ///< no others may be read

  // Query i sees the keys from i + q_offset - lookback to i + q_offset + lookahead.
  std::int64_t q_offset;
  std::int64_t lookback;
  std::int64_t lookahead;

  bool is_padding;  ///< it stands for packed rows outside all sequences
};

/// Consecutive keys that lie one row stride apart.
struct KeyRun {
  std::int64_t page;  ///< their index along the first axis of k and v
  std::int64_t row;
  std::int64_t keys;  ///< up to the end of the page, wherever the sample ends
};

/// The run that starts at one of a sample's rows of keys. Without a table, that is all the rest.
/// Its page has been checked.
KeyRun key_run(const Cache& cache, std::int64_t batch, std::int64_t row);

/// They cover every row of q and of k: packed rows outside all sequences form samples in which no
/// key may be read.
std::vector<Sample> samples_of(const Problem& problem);

}  // namespace tileattn::cpu
