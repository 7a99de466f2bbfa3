// Which scores of a task's rows and a tile of keys the masks hide.
#pragma once

#include "core/problem.hpp"
#include "cpu/mask_mod.hpp"
#include "cpu/schedule.hpp"
#include "cpu/simd/task_rows.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// It holds a mask_mod's values. Keys count from the tile's first, and rows from the task's.
class TileMask {
 public:
  TileMask(const Problem& problem, Index max_rows)
      : has_function_(problem.mask_mod != nullptr),
        function_(problem.mask_mod),
        panels_(has_function_ ? divide_up(max_rows, kPanelRows) : 0) {}

  /// Takes a tile. Returns false if the task need not visit it.
  bool find(const TaskRows& task, Span keys) {
    may_hide_keys_ = task.may_hide_keys();
    if (has_function_ && !evaluate(task, keys)) return false;
    return !may_hide_keys_ || find_visible_keys(task, keys) || task.bias_hides_keys();
  }

  /// Whether is_visible() is needed, and may be called.
  [[nodiscard]] bool may_hide_keys() const { return may_hide_keys_; }

  /// Whether some row sees the key.
  [[nodiscard]] bool is_visible(Index key) const {
    return is_visible_[key / kLanes][key % kLanes] != 0;
  }

  /// What the mask_mod keeps of the row's panel, among the keys that its positions let it see.
  [[nodiscard]] Coverage coverage(Index row) const {
    return has_function_ ? panels_[row / kPanelRows].coverage : Coverage::all;
  }

  // These two are for a coverage of `some`.

  /// Whether the mask_mod keeps one key, for the rows of a vector from `row` on.
  [[nodiscard]] Ints keeps_along_rows(Index row, int key) const {
    return (word(row, key) & (1U << (key % kKeysPerWord))) != 0;
  }

  /// Whether it keeps the keys of a vector from `key` on, for one row.
  [[nodiscard]] Ints keeps_along_keys(Index row, int key) const {
    const std::uint32_t bits = word(row, key)[row % kLanes] >> (key % kKeysPerWord);
    return (bits & bit_cast<Words>(1 << lane_numbers())) != 0;
  }

 private:
  static constexpr int kKeysPerWord = MaskMod::kKeysPerWord;

  struct Panel {
    Array<Array<Words, kBlockVectors>, kTileKeys / kKeysPerWord> words;
    Coverage coverage;
  };

  [[nodiscard]] const Words& word(Index row, int key) const {
    return panels_[row / kPanelRows].words[key / kKeysPerWord][row % kPanelRows / kLanes];
  }

  /// Returns whether the mask_mod keeps any score.
  [[gnu::noinline]] bool evaluate(const TaskRows& task, Span keys) {
    const Coverage of_task = function_.bound(task.block({0, task.rows()}, keys));
    if (of_task == Coverage::none) return false;
    bool keeps_any = false;
    for (Index first = 0; first < task.rows(); first += kPanelRows) {
      const Span rows{first, min(first + kPanelRows, task.rows())};
      const Span seen{.begin = max(task.seen_keys(rows.begin).begin, keys.begin),
                      .end = min(task.seen_keys(rows.end - 1).end, keys.end)};
      Panel& panel = panels_[first / kPanelRows];
      panel.coverage = seen.begin < seen.end ? of_task : Coverage::none;
      if (panel.coverage == Coverage::some) {
        panel.words = {};
        panel.coverage =
            function_.evaluate(task.block(rows, seen), keys.begin,
                               reinterpret_cast<std::uint32_t*>(&panel.words), kPanelRows);
      }
      keeps_any |= panel.coverage != Coverage::none;
    }
    may_hide_keys_ |= of_task == Coverage::some;
    return keeps_any;
  }

  /// Returns whether there are any.
  [[gnu::noinline]] bool find_visible_keys(const TaskRows& task, Span keys) {
    Ints has_any{};
    for (int key = 0; key < keys.end - keys.begin; key += kLanes) {
      const Index left = keys.end - keys.begin - key;
      const Ints exists = lane_numbers() < static_cast<int>(min<Index>(left, kLanes));
      Ints is_visible{};
      for (Index row = task.rows() - 1; row >= 0; --row) {
        if (coverage(row) == Coverage::none) continue;
        const Ints keeps = coverage(row) == Coverage::all ? exists : keeps_along_keys(row, key);
        is_visible |= keeps & task.visible_keys(row, keys.begin + key, left);
        if (sum_of_lanes(exists & ~is_visible) == 0) break;
      }
      is_visible_[key / kLanes] = is_visible;
      has_any |= is_visible;
    }
    return sum_of_lanes(has_any) != 0;
  }

  Array<Ints, kTileKeys / kLanes> is_visible_;
  bool may_hide_keys_ = false;
  bool has_function_;
  MaskMod function_;
  Buffer<Panel> panels_;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
