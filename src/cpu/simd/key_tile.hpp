#pragma once

#include "core/problem.hpp"
#include "cpu/schedule.hpp"
#include "cpu/sequences.hpp"
#include "cpu/simd/operands.hpp"
#include "cpu/simd/products.hpp"
#include "cpu/simd/vector.hpp"
#include "util/threads.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// Up to kTileKeys consecutive keys, and their values.
class KeyTile {
 public:
  static Index capacity(const Problem& problem) { return min<Index>(problem.seq_k, kTileKeys); }

  /// key_indices may repeat keys, and so name more than there are.
  explicit KeyTile(const Problem& problem, Index most_chosen = 0)
      : keys_(clamp(most_chosen, capacity(problem), kTileKeys), problem.dim),
        values_(clamp(most_chosen, capacity(problem), kTileKeys), problem.dim_v) {}

  /// Takes `keys`, after `lead` rows of zeros. Those after them, up to `prefetch_end`, are wanted
  /// next.
  template <class Element>
  void pack(const Operands<Element>& operands, Index lead, Span keys, Index prefetch_end) {
    poll_interrupt();  // here, because every long loop is one over tiles
    first_ = keys.begin - lead;
    size_ = keys.end - first_;
    keys_.clear(0, lead);
    values_.clear(0, lead);
    for (Index done = lead; done < size_;) {
      const KeyRun run = operands.run_from(first_ + done);
      const Index rows = min(run.keys, size_ - done);
      const Index available = min(run.keys, prefetch_end - first_ - done);
      operands.with_keys_and_values(run, [&](auto k, auto v) {
        keys_.pack(k, done, rows, available);
        values_.pack(v, done, rows, available);
      });
      done += rows;
    }
    if (operands.may_hide_keys()) clear_hidden(operands);
    keys_.pad_after(size_);
    values_.pad_after(size_);
  }

  [[nodiscard]] Index first_key() const { return first_; }
  [[nodiscard]] Index size() const { return size_; }

  /// How many of the tile's keys come before `key`.
  [[nodiscard]] int keys_before(Index key) const {
    return static_cast<int>(clamp(key - first_, 0, size_));
  }

  [[nodiscard]] const TileRows& keys() const { return keys_; }
  [[nodiscard]] const TileRows& values() const { return values_; }
  [[nodiscard]] TileRows& keys() { return keys_; }
  [[nodiscard]] TileRows& values() { return values_; }

 private:
  /// A hidden key may hold anything, and a probability of 0 would not cancel a NaN.
  void clear_hidden(const TaskRows& task) {
    for (Index first = 0; first < size_; first += kLanes) {
      const Ints is_visible = task.visible_keys(first_ + first, size_ - first);
      for (Index i = 0; i < min<Index>(size_ - first, kLanes); ++i) {
        if (is_visible[i] != 0) continue;
        keys_.clear(first + i, 1);
        values_.clear(first + i, 1);
      }
    }
  }

  TileRows keys_;
  TileRows values_;
  Index first_ = 0;
  Index size_ = 0;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
