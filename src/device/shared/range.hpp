#pragma once

namespace tileattn::device {

/// From `begin` up to `end`; empty unless the first is lower.
struct Range {
  int begin;
  int end;

  [[nodiscard]] constexpr bool holds(int index) const { return begin <= index && index < end; }
  [[nodiscard]] constexpr bool covers(Range part) const {
    return begin <= part.begin && part.end <= end;
  }
  [[nodiscard]] constexpr bool meets(Range part) const {
    return begin < part.end && part.begin < end;
  }
  /// The same, counted from `origin`.
  [[nodiscard]] constexpr Range from(int origin) const { return {begin - origin, end - origin}; }
};

}  // namespace tileattn::device
