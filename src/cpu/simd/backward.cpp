// The backward pass. A task's panels meet each tile of keys as in the forward, and keep their d_q.
// The tile's d_k and d_v are then summed over the task's rows, and join the keys' sums in order.

#include <cstring>

#include "cpu/backward_schedule.hpp"
#include "cpu/gradient_sums.hpp"
#include "cpu/score_mod.hpp"
#include "cpu/sequences.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/gradient_panel.hpp"
#include "cpu/simd/key_tile.hpp"
#include "cpu/simd/operands.hpp"
#include "cpu/simd/packed_rows.hpp"
#include "cpu/simd/products.hpp"
#include "cpu/simd/score_function.hpp"
#include "cpu/simd/strided.hpp"
#include "cpu/simd/task_rows.hpp"
#include "cpu/simd/vector.hpp"
#include "util/threads.hpp"

namespace tileattn::cpu::TILEATTN_ISA {
namespace {

void add_row(const Floats* terms, Index width, float* sums) {
  auto* const to = reinterpret_cast<Fp32*>(sums);
  for (Index i = 0; i < width; i += kLanes) {
    store(load(to + i, width - i) + *terms++, to + i, width - i);
  }
}

/// One thread's memory, and its work on a task.
class Worker {
 public:
  Worker(const BackwardProblem& problem, Claim& claim, GradientSums* d_bias, GradientSums* d_sinks)
      : problem_(problem),
        claim_(claim),
        d_bias_(d_bias),
        d_sinks_(d_sinks),
        score_mod_(problem),
        score_function_(problem, score_mod_),
        footprint_(GradientPanel::footprint(problem)),
        memory_(divide_up(claim.task_rows(), kPanelRows) * footprint_),
        panels_(divide_up(claim.task_rows(), kPanelRows)),
        tile_(problem, claim.task_rows()),
        matrices_(problem, claim.task_rows(), KeyTile::capacity(problem)),
        d_keys_(KeyTile::capacity(problem), problem.dim),
        d_values_(KeyTile::capacity(problem), problem.dim_v) {}

  void run(const BackwardTask& task) {
    const TaskRows rows(problem_, task);
    const Span seen = rows.all_seen_keys();
    if (task.is_first) clear_key_sums(task);
    claim_.pass(seen.begin);

    const Index panels = divide_up(task.rows, kPanelRows);
    for (Index i = 0; i < panels; ++i) {
      panels_[i].start(problem_, rows, i * kPanelRows, score_function_, matrices_,
                       &memory_[i * footprint_]);
    }
    matrices_.query_factor.update(task.rows);
    matrices_.d_out_factor.update(task.rows);
    if (d_sinks_ != nullptr) add_to_sinks(rows);

    for (Index key = seen.begin; key < seen.end; key += kTileKeys) {
      const Span keys{.begin = key, .end = min(key + kTileKeys, seen.end)};
      if (!pack_tile(task, keys, seen.end)) {
        claim_.pass(keys.end);
        continue;
      }
      const Span active = attend(task.rows);
      // dV = Pᵀ dO and dK = dSᵀ Q
      products_.sum_over_rows(matrices_.probabilities, tile_.size(), matrices_.d_out_factor, active,
                              d_values_);
      products_.sum_over_rows(matrices_.d_products, tile_.size(), matrices_.query_factor, active,
                              d_keys_);

      claim_.await(keys.end);
      add_to_keys(task);
      if (d_bias_ != nullptr) add_to_bias(rows, active);
      claim_.pass(keys.end);
    }

    if (score_mod_.sums_captured()) {
      claim_.await_all();  // any key's terms may go to any entry
      score_mod_.flush_captured();
    }
    if (claim_.finish()) write_keys(task, rows);
    for (Index i = 0; i < panels; ++i) panels_[i].finish();
  }

 private:
  [[nodiscard]] Index sums_per_key() const { return problem_.dim + problem_.dim_v; }

  [[nodiscard]] float* sums_of(const BackwardTask& task, Index key) const {
    return task.key_sums + (key - task.sequence.keys.begin) * sums_per_key();
  }

  void clear_key_sums(const BackwardTask& task) const {
    const auto [begin, end] = task.sequence.keys;
    for (Index key = begin; key < end; key += kTileKeys) {
      poll_interrupt();
      const Index keys = min<Index>(kTileKeys, end - key);
      std::memset(sums_of(task, key), 0, keys * sums_per_key() * sizeof(float));
    }
  }

  /// Returns false if masks hide the whole tile.
  bool pack_tile(const Task& task, Span keys, Index prefetch_end) {
    bool is_seen = false;
    with_input_element(problem_.dtype, [&]<class Element>(Element /*tag*/) {
      is_seen = tile_.pack(Operands<Element>(problem_, task), /*lead=*/0, keys, prefetch_end);
    });
    if (!is_seen) return false;
    products_.begin_backward(tile_.keys(), tile_.values(), matrices_.query_factor,
                             matrices_.d_out_factor);
    return true;
  }

  /// Returns the rows of the panels that see the tile, of which there is at least one.
  Span attend(Index rows) {
    Span active{.begin = rows, .end = 0};
    for (Index first = 0; first < rows; first += kPanelRows) {
      if (panels_[first / kPanelRows].attend(tile_, products_)) {
        active = {.begin = min(active.begin, first), .end = min(first + kPanelRows, rows)};
      }
    }
    return active;
  }

  void add_to_keys(const BackwardTask& task) const {
    for (Index i = 0; i < tile_.size(); ++i) {
      float* const sums = sums_of(task, tile_.first_key() + i);
      add_row(d_keys_.vectors(i), problem_.dim, sums);
      add_row(d_values_.vectors(i), problem_.dim_v, sums + problem_.dim);
    }
  }

  void add_to_bias(const TaskRows& rows, Span active) const {
    const PackedRows& d_scores = matrices_.d_scores;
    for (Index row = active.begin; row < active.end; ++row) {
      d_bias_->add(rows.sequence().batch, rows.head(row), rows.tensor_row(row), tile_.first_key(),
                   d_scores.scalars(0) + row, tile_.size(), d_scores.scalars_per_row());
    }
  }

  void add_to_sinks(const TaskRows& rows) const {
    for (Index row = 0; row < rows.rows(); ++row) {
      const float term = panels_[row / kPanelRows].d_sink(row % kPanelRows);
      d_sinks_->add(rows.sequence().batch, rows.head(row), rows.tensor_row(row), 0, &term, 1, 0);
    }
  }

  /// Writes d_k and d_v for the task's sequence and KV head.
  void write_keys(const BackwardTask& task, const TaskRows& rows) const {
    const Sequence& sequence = task.sequence;
    const auto write = [&](const Rows<void>& to, Index first_sum, Index width, float factor) {
      for (Index key = 0; key < sequence.key_rows; ++key) {
        if (key % kTileKeys == 0) poll_interrupt();
        const Index later = min(key + kPrefetchRows, sequence.key_rows - 1);
        prefetch_row(to.data, problem_.dtype, rows.key_offset(to, later), width);
        const Index offset = rows.key_offset(to, key);
        if (key >= sequence.keys.begin && key < sequence.keys.end) {
          store_row(sums_of(task, key) + first_sum, factor, width, to.data, problem_.dtype, offset);
        } else {
          zero_row(width, to.data, problem_.dtype, offset);
        }
      }
    };
    write(problem_.d_k, 0, problem_.dim, score_function_.gradient_scale());
    write(problem_.d_v, problem_.dim, problem_.dim_v, 1);
  }

  const BackwardProblem& problem_;
  Claim& claim_;
  GradientSums* d_bias_;
  GradientSums* d_sinks_;
  ScoreMod score_mod_;
  ScoreFunction score_function_;
  Index footprint_;
  Buffer<Floats> memory_;
  Buffer<GradientPanel> panels_;
  KeyTile tile_;
  Products products_;
  TaskMatrices matrices_;
  PackedRows d_keys_;  // of the tile, less the factor of the scale
  PackedRows d_values_;
};

}  // namespace

void backward(const BackwardProblem& problem, Claim& claim, GradientSums* d_bias,
              GradientSums* d_sinks) {
  Worker worker(problem, claim, d_bias, d_sinks);
  for (BackwardTask task{}; claim.next(task);) worker.run(task);
}

}  // namespace tileattn::cpu::TILEATTN_ISA
