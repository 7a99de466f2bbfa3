// What varies by sequence: its bounds, pages, scales and dropout mask. The kernels call these out
// of line, because they may not call inline functions from elsewhere: see simd/vector.hpp.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.hpp"
#include "core/requests.hpp"

namespace tileattn::cpu {

/// A batch entry or a packed sequence, with all that its offset tensors say read and clamped.
/// Its queries and keys count from its own first ones.
struct Sequence {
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

  /// If not null, `keys` count the entries of this list, and each entry is a key's true number.
  const std::int64_t* chosen;
};

/// Consecutive keys that lie one row stride apart.
struct KeyRun {
  std::int64_t page;  ///< their index along the first axis of k and v
  std::int64_t row;
  std::int64_t keys;  ///< up to the end of the page, wherever the sequence ends
};

/// The run that starts at one of a sequence's rows of keys. Without a table, that is all the rest.
/// Its page has been checked.
KeyRun key_run(const Cache& cache, std::int64_t batch, std::int64_t row);

/// They cover every row of q and of k: packed rows outside all sequences form sequences in which no
/// key may be read.
std::vector<Sequence> sequences_of(const Problem& problem);

/// Narrows a sequence to the keys that one query names in key_indices and may see. `chosen` has
/// room for top_k numbers.
void choose_keys(const Problem& problem, Sequence& sequence, std::int64_t query,
                 std::int64_t* chosen);

float read_scale(const Scale& scale, std::int64_t batch, std::int64_t kv_head);

/// The factor by which dropout multiplies a probability that it keeps.
float kept_dropout_gain(const Problem& problem);

/// Writes the factor by which dropout multiplies a query's probability for each of `keys`.
void draw_dropout_gains(const Problem& problem, std::int64_t batch, std::int64_t head,
                        std::int64_t query, Span keys, float* gains);

}  // namespace tileattn::cpu
