// Which keys each query of a sequence sees, and so which blocks of keys a tile visits.
#pragma once

#include "device/shared/variant.hpp"

namespace tileattn::device {

/// How far before and after its own position a query sees.
struct Reach {
  i64 back;
  i64 ahead;
};

/// One sequence. Its queries and keys are numbered from 0, wherever they lie in their tensors.
struct Sequence {
  Sequence() = default;

  /// `position` is that of query 0 among the keys.
  constexpr Sequence(Range query_rows, Range key_rows, i64 position, Reach reach)
      : first_query_row(query_rows.begin),
        first_key_row(key_rows.begin),
        queries(query_rows.end - query_rows.begin),
        keys(key_rows.end - key_rows.begin),
        offset(static_cast<int>(position)),
        seen_by_first{static_cast<int>(clamp<i64>(position - reach.back, 1 - queries, keys)),
                      static_cast<int>(clamp<i64>(position + reach.ahead + 1, 1 - queries, keys))} {
  }

  template <Variant kVariant>
  [[nodiscard]] constexpr Range seen_by(int query) const {
    const int end = seen_by_first.end;
    // A ragged tile may begin before query 0.
    const int lowest = kVariant.has_uncut_blocks() ? max_of(seen_by_first.begin, 0) : 0;
    return {kVariant.windowed ? max_of(query + seen_by_first.begin, lowest) : 0,
            kVariant.causal ? min_of(query, keys - end) + end : keys};
  }

  template <Variant kVariant>
  [[nodiscard]] constexpr Range seen_by_any(Range some) const {
    return {seen_by<kVariant>(some.begin).begin, seen_by<kVariant>(some.end - 1).end};
  }

  template <Variant kVariant>
  [[nodiscard]] constexpr Range seen_by_all(Range some) const {
    return {seen_by<kVariant>(some.end - 1).begin, seen_by<kVariant>(some.begin).end};
  }

  /// The keys that some query sees. The others must not be read: 0 times NaN is not 0.
  template <Variant kVariant>
  [[nodiscard]] constexpr Range visible() const {
    const Range seen = seen_by_any<kVariant>({0, queries});
    return {seen.begin, kVariant.causal ? max_of(seen.begin, seen.end) : keys};
  }

  /// The queries that see a key, which exists. The range may reach beyond them.
  template <Variant kVariant>
  [[nodiscard]] constexpr Range seeing(int key) const {
    return {kVariant.causal ? key + 1 - seen_by_first.end : 0,
            kVariant.windowed ? key + 1 - seen_by_first.begin : queries};
  }

  /// Empty or within the queries. At least one of the keys exists.
  template <Variant kVariant>
  [[nodiscard]] constexpr Range seeing_any(Range some) const {
    return {max_of(seeing<kVariant>(max_of(some.begin, 0)).begin, 0),
            min_of(seeing<kVariant>(min_of(some.end, keys) - 1).end, queries)};
  }

  /// The same. No query sees a key that does not exist.
  template <Variant kVariant>
  [[nodiscard]] constexpr Range seeing_all(Range some) const {
    if (!Range{0, keys}.covers(some)) return {};
    return {max_of(seeing<kVariant>(some.end - 1).begin, 0),
            min_of(seeing<kVariant>(some.begin).end, queries)};
  }

  friend constexpr bool operator==(const Sequence&, const Sequence&) = default;

  int first_query_row;
  int first_key_row;
  int queries;
  int keys;
  int offset;
  Range seen_by_first;  ///< each later query's is one further on, before it is cut to the keys
};

/// The blocks of kKeys that hold any of the keys, which begin at 0 or later.
template <int kKeys>
constexpr Range blocks_meeting(Range keys) {
  if (keys.begin > 0 && keys.begin >= keys.end) return {};
  return {static_cast<int>(static_cast<u32>(keys.begin) / kKeys),
          static_cast<int>(ceil_div<u32>(max_of(keys.end, 0), kKeys))};
}

/// Those that hold no others.
template <int kKeys>
constexpr Range blocks_within(Range keys) {
  return {static_cast<int>(ceil_div<u32>(keys.begin, kKeys)),
          static_cast<int>(static_cast<u32>(max_of(keys.end, 0)) / kKeys)};
}

}  // namespace tileattn::device
