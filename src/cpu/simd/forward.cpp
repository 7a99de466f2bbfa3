// The forward pass. Each tile of keys is packed once for a task, and then met by all its panels.

#include "core/problem.hpp"
#include "cpu/dispatch.hpp"
#include "cpu/schedule.hpp"
#include "cpu/score_mod.hpp"
#include "cpu/sequences.hpp"
#include "cpu/simd/key_tile.hpp"
#include "cpu/simd/operands.hpp"
#include "cpu/simd/products.hpp"
#include "cpu/simd/query_panel.hpp"
#include "cpu/simd/score_function.hpp"
#include "cpu/simd/single_query.hpp"
#include "cpu/simd/strided.hpp"
#include "cpu/simd/vector.hpp"

#ifdef TILEATTN_AMX
namespace tileattn::cpu::TILEATTN_FMA_ISA {
extern const InstructionSet kKernels;
}
#endif

namespace tileattn::cpu::TILEATTN_ISA {

/// Defined in backward.cpp.
void backward(const BackwardProblem& problem, Claim& claim, GradientSums* d_bias,
              GradientSums* d_sinks);

namespace {

/// One thread's panels of one kind, for tasks of up to `max_rows` rows.
template <class Panel>
class Panels {
 public:
  Panels(const Problem& problem, Index max_rows)
      : problem_(problem),
        footprint_(Panel::footprint(problem)),
        memory_(divide_up(max_rows, Panel::kRows) * footprint_),
        panels_(divide_up(max_rows, Panel::kRows)) {}

  template <class Element>
  void run(const Operands<Element>& operands, const KvSplit& split, KeyTile& tile,
           Products& products, ScoreMod& score_mod) {
    const ScoreFunction score_function(problem_, score_mod, operands.product_scale());
    const Index count = divide_up(operands.rows(), Panel::kRows);
    for (Index i = 0; i < count; ++i) {
      panels_[i].start(operands, i * Panel::kRows, score_function, &memory_[i * footprint_]);
    }

    // Tiles end at the same keys wherever a task begins, or the partition would change the sums.
    const Index tile_origin = operands.sequence().keys.begin;
    const Span seen = operands.all_seen_keys();
    const Index end = min(seen.end, split.keys.end);
    for (Index key = max(seen.begin, split.keys.begin); key < end;) {
      const Index tile_end = min(key + kTileKeys - (key - tile_origin) % kTileKeys, end);
      const Index lead = (key - tile_origin) % operands.key_group();
      if (tile.pack(operands, lead, {.begin = key, .end = tile_end}, end)) {
        products.begin_forward(tile.keys(), tile.values());
        for (Index i = 0; i < count; ++i) panels_[i].attend(tile);
      }
      key = tile_end;
    }
    if constexpr (kRoundsProbabilities) {
      for (Index i = 0; i < count; ++i) panels_[i].correct_for_rounding();
    }
    if (split.count > 1 && !merge_splits(split, count)) return;
    for (Index i = 0; i < count; ++i) panels_[i].finish(operands);
  }

 private:
  /// Stores the states of the first `count` panels. If no other split is left, it gives them the
  /// merge of all splits and returns true. The order is fixed, whichever split that is.
  bool merge_splits(const KvSplit& split, Index count) {
    const auto states = [&](Index index, Index panel) {
      return split.states + index * split.split_stride + panel * Panel::kRows * split.row_stride;
    };
    for (Index i = 0; i < count; ++i) panels_[i].store_state(states(split.index, i));
    if (!finish_split(split)) return false;
    for (Index i = 0; i < count; ++i) {
      panels_[i].reset();
      for (Index index = 0; index < split.count; ++index) panels_[i].merge_state(states(index, i));
    }
    return true;
  }

  const Problem& problem_;
  Index footprint_;
  Buffer<Floats> memory_;
  Buffer<Panel> panels_;
};

template <class Element>
void forward_as(const Problem& problem, Schedule& schedule) {
  Panels<SingleQuery> single_queries(problem, min(schedule.task_rows(), kMaxSingleQueries));
  Panels<QueryPanel> panels(problem, schedule.task_rows());
  KeyTile tile(problem, schedule.task_rows(), schedule.most_chosen());
  Products products;
  ScoreMod score_mod(problem);
  Buffer<Index> chosen(max<Index>(schedule.most_chosen(), 0));

  Task task{};
  KvSplit split{};
  while (schedule.next(task, split)) {
    if (schedule.most_chosen() >= 0) {
      choose_keys(problem, task.sequence, task.first_row / task.rows, &chosen[0]);
      split.keys = task.sequence.keys;
    }
    const Operands<Element> operands(problem, task);
    if constexpr (kMaxSingleQueries > 0) {
      if (operands.has_single_queries()) {
        single_queries.run(operands, split, tile, products, score_mod);
        continue;
      }
    }
    panels.run(operands, split, tile, products, score_mod);
  }
}

void forward(const Problem& problem, Schedule& schedule) {
  with_input_element(problem.dtype, [&]<class Element>(Element /*tag*/) {
    forward_as<Element>(problem, schedule);
  });
}

void narrow(const float* from, Index count, DType dtype, void* to, Index stride) {
  if (dtype == DType::e4m3) {
    for (Index i = 0; i < count; ++i)
      store(broadcast(from[i]), static_cast<E4m3*>(to) + i * stride, 1);
    return;
  }
  if (stride == 1) return store_row(from, 1, count, to, dtype, 0);
  for (Index i = 0; i < count; ++i) store_row(from + i, 1, 1, to, dtype, i * stride);
}

void widen(const void* from, Index count, DType dtype, float* to) {
  const auto widen_all = [&]<class Element>(Element /*tag*/) {
    for (Index i = 0; i < count; i += kLanes) {
      const Floats values = load(static_cast<const Element*>(from) + i, count - i);
      store(values, reinterpret_cast<Fp32*>(to) + i, count - i);
    }
  };
  if (dtype == DType::e4m3) return widen_all(E4m3{});
  with_element(dtype, widen_all);
}

}  // namespace

extern constexpr InstructionSet kKernels{.name = TILEATTN_ISA_NAME,
                                         .panel_rows = QueryPanel::kRows,
                                         .max_task_rows = kMaxTaskRows,
                                         .max_backward_task_rows = kMaxBackwardTaskRows,
#ifdef TILEATTN_AMX
                                         .for_other_dtypes = &TILEATTN_FMA_ISA::kKernels,
#endif
                                         .forward = forward,
                                         .backward = backward,
                                         .narrow = narrow,
                                         .widen = widen};

}  // namespace tileattn::cpu::TILEATTN_ISA
