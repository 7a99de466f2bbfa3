#pragma once

#include "core/problem.hpp"
#include "cpu/schedule.hpp"
#include "cpu/sequences.hpp"
#include "cpu/simd/operands.hpp"
#include "cpu/simd/products.hpp"
#include "cpu/simd/tile_mask.hpp"
#include "cpu/simd/vector.hpp"
#include "util/threads.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// Up to kTileKeys consecutive keys, their values, and their mask for the rows of a task.
class KeyTile {
 public:
  static Index capacity(const Problem& problem) { return min<Index>(problem.seq_k, kTileKeys); }

  /// key_indices may repeat keys, and so name more than there are.
  KeyTile(const Problem& problem, Index max_rows, Index most_chosen = 0)
      : mask_(problem, max_rows),
        keys_(clamp(most_chosen, capacity(problem), kTileKeys), problem.dim),
        values_(clamp(most_chosen, capacity(problem), kTileKeys), problem.dim_v) {}

  /// Takes `keys`, after `lead` rows of zeros. Those after them, up to `prefetch_end`, are wanted
  /// next. Returns false, and reads no key, if masks hide the whole tile from the task.
  template <class Element>
  bool pack(const Operands<Element>& operands, Index lead, Span keys, Index prefetch_end) {
    poll_interrupt();  // here, because every long loop is one over tiles
    first_ = keys.begin - lead;
    size_ = keys.end - first_;
    if (!mask_.find(operands, {first_, keys.end})) return false;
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
    if (mask_.may_hide_keys()) clear_hidden();
    keys_.pad_after(size_);
    values_.pad_after(size_);
    return true;
  }

  [[nodiscard]] Index first_key() const { return first_; }
  [[nodiscard]] Index size() const { return size_; }

  /// How many of the tile's keys come before `key`.
  [[nodiscard]] int keys_before(Index key) const {
    return static_cast<int>(clamp(key - first_, 0, size_));
  }

  [[nodiscard]] const TileMask& mask() const { return mask_; }
  [[nodiscard]] const TileRows& keys() const { return keys_; }
  [[nodiscard]] const TileRows& values() const { return values_; }
  [[nodiscard]] TileRows& keys() { return keys_; }
  [[nodiscard]] TileRows& values() { return values_; }

 private:
  /// A hidden key may hold anything, and a probability of 0 would not cancel a NaN.
  void clear_hidden() {
    for (Index key = 0; key < size_; ++key) {
      if (mask_.is_visible(key)) continue;
      keys_.clear(key, 1);
      values_.clear(key, 1);
    }
  }

  TileMask mask_;
  TileRows keys_;
  TileRows values_;
  Index first_ = 0;
  Index size_ = 0;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
